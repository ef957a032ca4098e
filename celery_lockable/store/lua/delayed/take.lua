-- Remove a call's note, so that it can no longer be cancelled through it. If it has been, and `ms` is not 0, remember
-- that for only so long. Returns 1 if the call is cancelled, else 0.
local note, cancelled = unpack(KEYS)
local call, ms = unpack(ARGV)

if cjson.decode(redis.call('GET', note) or '[]')[1] == call then redis.call('DEL', note) end
return ms == '0' and redis.call('EXISTS', cancelled) or redis.call('PEXPIRE', cancelled, ms)
