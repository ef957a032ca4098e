-- 'set' one item of a list, or 'remove' it, for which `item` is a unique marker. Returns the old item, or nil.
--include object
local list = open_object(KEYS, ARGV)
local index, action, item = unpack(ARGV, 4)

local old = redis.call('LINDEX', list.key, index)
if not old then return false end
redis.call('LSET', list.key, index, item)
if action == 'remove' then redis.call('LREM', list.key, tonumber(index) < 0 and -1 or 1, item) end
return written(list, old)
