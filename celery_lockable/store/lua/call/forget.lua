-- Remove a call's note, if it starts with `start`. Returns 1 if the call has been cancelled, else 0.
local note, start = KEYS[1], ARGV[1]

local text = redis.call('GET', note) or ''
if string.sub(text, 1, #start) == start then redis.call('DEL', note) end
return string.find(text, '^cancelled') and 1 or 0
