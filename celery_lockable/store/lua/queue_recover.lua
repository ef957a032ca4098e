-- Put the ids of dead consumers back at the front, in the order in which they were taken.
-- KEYS: items, leases, backups, a backup's key without its consumer   Result: how many ids went back
--include object_shared
--include clock
local moved = 0
for _, consumer in ipairs(redis.call('ZREVRANGE', KEYS[3], 0, -1)) do
  if (tonumber(redis.call('ZSCORE', KEYS[2], consumer)) or 0) <= now then
    while redis.call('LMOVE', KEYS[4] .. consumer, key, 'RIGHT', 'LEFT') do moved = moved + 1 end
    redis.call('ZREM', KEYS[2], consumer)
    redis.call('ZREM', KEYS[3], consumer)
  end
end
return moved > 0 and written(moved) or 0
