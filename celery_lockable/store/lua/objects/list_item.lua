-- Replace or remove one item of a list.
-- ARGV: ..., index, 'set' and the new item, or 'remove' and a unique marker   Result: the old item, or nil
--include object
local index, item = ARGV[4], ARGV[6]
local old = redis.call('LINDEX', key, index)
if not old then return false end
redis.call('LSET', key, index, item)
if ARGV[5] == 'remove' then redis.call('LREM', key, tonumber(index) < 0 and -1 or 1, item) end
return written(old)
