-- KEYS: items, leases, backups, a backup's key without its consumer
-- Result: {consumer, 1 if it is alive, its ids} for each backup, the oldest first
--include clock
local found = {}
for n, consumer in ipairs(redis.call('ZRANGE', KEYS[3], 0, -1)) do
  local alive = (tonumber(redis.call('ZSCORE', KEYS[2], consumer)) or 0) > now
  found[n] = {consumer, alive and 1 or 0, redis.call('LRANGE', KEYS[4] .. consumer, 0, -1)}
end
return found
