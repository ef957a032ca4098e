-- KEYS: a shard's due and sent   ARGV: most of each   Result: the members of each whose time has come
--include clock
return {
  redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', digits(now), 'LIMIT', 0, ARGV[1]),
  redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', digits(now), 'LIMIT', 0, ARGV[2]),
}
