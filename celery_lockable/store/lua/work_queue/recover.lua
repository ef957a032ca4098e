-- Put the ids of dead consumers back at the front, in the order in which they were taken.
-- KEYS: items, leases, backups, then the backup of each consumer   ARGV: ..., those consumers, the oldest first
-- Result: how many ids went back
--include object
--include clock
local leases, backups = KEYS[2], KEYS[3]
local moved = 0
for n = #KEYS, 4, -1 do
  -- The three shared arguments come first, as the three keys above do, so one index serves for both.
  local backup, consumer = KEYS[n], ARGV[n]
  if (tonumber(redis.call('ZSCORE', leases, consumer)) or 0) <= now then
    while redis.call('LMOVE', backup, key, 'RIGHT', 'LEFT') do moved = moved + 1 end
    redis.call('ZREM', leases, consumer)
    redis.call('ZREM', backups, consumer)
  end
end
return moved > 0 and written(moved) or 0
