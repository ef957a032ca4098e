-- Reverse a list. Returns nil.
--include object
local list = open_object(KEYS, ARGV)

local items = redis.call('LRANGE', list.key, 0, -1)
redis.call('DEL', list.key)
add_all('LPUSH', list.key, items)
return written(list, false)
