-- Add a message to the end of a serial queue's saved messages. A worker that has lost its lease may not, as the next
-- owner could have run that message already. Returns 1 if it is saved, or 0 if the lease is gone.
--include clock
local leases, saved = unpack(KEYS)
local token, entry = unpack(ARGV)

if not is_live(leases, token, read_clock()) then return 0 end
local last = redis.call('ZRANGE', saved, -1, -1, 'WITHSCORES')[2] or 0
redis.call('ZADD', saved, 'NX', last + 1, entry)
return 1
