-- On a Redis broker: acknowledge a taken message or, given a due time, defer it.
-- KEYS: taken, unacked, unacked_index   ARGV: tag[, due time, score for unacked_index]
--include even_if_full
even_if_full(KEYS[1])
if ARGV[2] then
  redis.call('ZADD', KEYS[1], 'XX', ARGV[2], ARGV[1])
  redis.call('ZADD', KEYS[3], 'XX', ARGV[3], ARGV[1])
else
  redis.call('ZREM', KEYS[1], ARGV[1])
  redis.call('HDEL', KEYS[2], ARGV[1])
  redis.call('ZREM', KEYS[3], ARGV[1])
end
