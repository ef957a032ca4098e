-- Note something of a call for `ms`, unless the call has been cancelled. Returns 1 if it has, else 0.
local note = KEYS[1]
local text, ms = unpack(ARGV)

if string.find(redis.call('GET', note) or '', '^cancelled') then return 1 end
redis.call('DEL', note)  -- which also makes a full Redis let the script go on
redis.call('SET', note, text, 'PX', ms)
return 0
