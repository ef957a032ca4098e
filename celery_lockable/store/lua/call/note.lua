-- Note which lock a call has, for `ms`. Returns nil.
local note = KEYS[1]
local text, ms = unpack(ARGV)

redis.call('DEL', note)  -- which makes a full Redis let the script go on
redis.call('SET', note, text, 'PX', ms)
