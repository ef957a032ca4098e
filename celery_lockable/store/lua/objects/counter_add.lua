-- Add `step` to a counter. A missing one begins at `start`, or is left alone if that is ''. One above `highest` is left
-- alone too, unless that is ''. Returns the new value as text, as Lua's numbers are floats; or nil if it added nothing.
--include object
local counter = open_object(KEYS, ARGV)
local step, start, highest = unpack(ARGV, 4)

local stored = redis.call('GET', counter.key)
local value = stored or start
if value == '' or (highest ~= '' and tonumber(value) > tonumber(highest)) then return false end
if not stored then redis.call('SET', counter.key, value) end
redis.call('INCRBY', counter.key, step)
return written(counter, redis.call('GET', counter.key))
