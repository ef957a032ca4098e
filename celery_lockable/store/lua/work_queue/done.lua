-- Forget the id that a consumer has handled.
-- KEYS: items, leases, backups, the consumer's backup   ARGV: consumer
redis.call('ZREM', KEYS[2], ARGV[1])
redis.call('ZREM', KEYS[3], ARGV[1])
redis.call('DEL', KEYS[4])
