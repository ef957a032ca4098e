-- Cancel a call that a worker keeps until its ETA, if its note is still `text`. Returns 1 if it is cancelled, else 0.
local note = KEYS[1]
local text, request, ms = unpack(ARGV)

local found, receipt = redis.call('GET', note), 'cancelled ' .. request
if found ~= text then return found == receipt and 1 or 0 end
redis.call('DEL', note)  -- which also makes a full Redis let the script go on
redis.call('SET', note, receipt, 'PX', ms)
return 1
