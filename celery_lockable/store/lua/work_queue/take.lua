-- Move a work queue's next id to the consumer's backup, under a lease. A second run returns the same id.
-- KEYS: items, leases, backups, the consumer's backup   ARGV: consumer, ms   Result: the id, or nil
--include clock
local item = redis.call('LINDEX', KEYS[4], 0) or redis.call('LMOVE', KEYS[1], KEYS[4], 'LEFT', 'RIGHT')
if not item then return false end
local last = tonumber(redis.call('ZRANGE', KEYS[3], -1, -1, 'WITHSCORES')[2] or 0)
redis.call('ZADD', KEYS[3], 'NX', digits(last + 1), ARGV[1])
redis.call('ZADD', KEYS[2], digits(now + ARGV[2]), ARGV[1])
return item
