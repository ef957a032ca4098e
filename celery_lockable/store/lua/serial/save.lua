-- Add a message to the end of a serial queue's saved messages. A worker that has lost its lease may not: the next
-- owner could have run that message already.
-- KEYS: leases, saved   ARGV: token, entry   Result: 1 if it is saved, 0 if the lease is gone
--include clock
local leases, saved, token, entry = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
if (tonumber(redis.call('ZSCORE', leases, token)) or 0) <= now then return 0 end
local last = redis.call('ZRANGE', saved, -1, -1, 'WITHSCORES')[2] or 0
redis.call('ZADD', saved, 'NX', last + 1, entry)
return 1
