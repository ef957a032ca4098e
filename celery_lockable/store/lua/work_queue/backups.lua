-- Read the consumers' backups. Returns {consumer, 1 if it is alive, its ids} for each one that still has a backup.
--include clock
--include rest
local leases, backup_lists, consumers = KEYS[1], rest(KEYS, 2), ARGV

local found, now = {}, read_clock()
for n, consumer in ipairs(consumers) do
  local alive = is_live(leases, consumer, now)
  local ids = redis.call('LRANGE', backup_lists[n], 0, -1)
  if #ids > 0 then found[#found + 1] = {consumer, alive and 1 or 0, ids} end
end
return found
