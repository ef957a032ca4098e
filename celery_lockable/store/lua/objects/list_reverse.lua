-- Reverse a list.
--include object
local items = redis.call('LRANGE', key, 0, -1)
redis.call('DEL', key)
add_all('LPUSH', items)
return written(false)
