-- ARGV: ..., the step, the start or '' to leave a missing counter alone, the highest value to add to or ''
-- Result: the new value as text, since Lua's numbers are floats; or nil if nothing was added
--include object
local stored = redis.call('GET', key)
local value = stored or ARGV[5]
if value == '' or (ARGV[6] ~= '' and tonumber(value) > tonumber(ARGV[6])) then return false end
if not stored then redis.call('SET', key, value) end
redis.call('INCRBY', key, ARGV[4])
return written(redis.call('GET', key))
