-- Move a work queue's next id to the consumer's backup, under a lease. Returns that id, also on a second run, or nil.
--include clock
local items, leases, backups, backup = unpack(KEYS)
local consumer, lease_ms = unpack(ARGV)

local now = read_clock()
local item = redis.call('LINDEX', backup, 0) or redis.call('LMOVE', items, backup, 'LEFT', 'RIGHT')
if not item then return false end
local last = tonumber(redis.call('ZRANGE', backups, -1, -1, 'WITHSCORES')[2] or 0)
redis.call('ZADD', backups, 'NX', digits(last + 1), consumer)
redis.call('ZADD', leases, digits(now + lease_ms), consumer)
return item
