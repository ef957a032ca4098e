-- KEYS: leases, then the backup of each consumer   ARGV: those consumers
-- Result: {consumer, 1 if it is alive, its ids} for each of them that still has a backup
--include clock
local found = {}
for n, consumer in ipairs(ARGV) do
  local alive = (tonumber(redis.call('ZSCORE', KEYS[1], consumer)) or 0) > now
  local ids = redis.call('LRANGE', KEYS[1 + n], 0, -1)
  if #ids > 0 then found[#found + 1] = {consumer, alive and 1 or 0, ids} end
end
return found
