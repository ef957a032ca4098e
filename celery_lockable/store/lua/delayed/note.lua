-- Note that a worker keeps a call until its ETA, unless the call is cancelled. Returns 1 if it is, else 0.
local note, cancelled = unpack(KEYS)
local text, ms = unpack(ARGV)

if redis.call('EXISTS', cancelled) == 1 then return 1 end
redis.call('DEL', note)  -- which makes a full Redis let the script go on
redis.call('SET', note, text, 'PX', ms)
return 0
