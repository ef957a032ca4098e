--script work_queue/take
-- Move a work queue's next id to the consumer's backup, under a lease. Returns that id, also on a second run, or nil.
--include clock
local items, leases, backups, backup = unpack(KEYS)
local consumer, lease_ms = unpack(ARGV)

local now = read_clock()
local item = redis.call('LINDEX', backup, 0) or redis.call('LMOVE', items, backup, 'LEFT', 'RIGHT')
if not item then return false end
local last = tonumber(redis.call('ZRANGE', backups, -1, -1, 'WITHSCORES')[2] or 0)
redis.call('ZADD', backups, 'NX', digits(last + 1), consumer)
redis.call('ZADD', leases, digits(now + lease_ms), consumer)
return item


--script work_queue/done
-- Forget the id that a consumer has handled. Returns nil.
local _, leases, backups, backup = unpack(KEYS)
local consumer = ARGV[1]

redis.call('ZREM', leases, consumer)
redis.call('ZREM', backups, consumer)
redis.call('DEL', backup)


--script work_queue/backups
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


--script work_queue/recover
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
