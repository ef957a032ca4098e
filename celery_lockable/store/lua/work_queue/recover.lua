-- Put the ids of dead consumers back at the front. The consumers come in the order in which they took their ids.
-- Returns how many ids went back.
--include object
--include clock
--include rest
local queue, leases, backups = open_object(KEYS, ARGV), KEYS[2], KEYS[3]
local backup_lists, consumers = rest(KEYS, 4), rest(ARGV, 4)

local moved, now = 0, read_clock()
for n = #consumers, 1, -1 do
  if not is_live(leases, consumers[n], now) then
    while redis.call('LMOVE', backup_lists[n], queue.key, 'RIGHT', 'LEFT') do moved = moved + 1 end
    redis.call('ZREM', leases, consumers[n])
    redis.call('ZREM', backups, consumers[n])
  end
end
return moved > 0 and written(queue, moved) or 0
