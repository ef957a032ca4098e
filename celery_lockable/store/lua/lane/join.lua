-- Add a call at the back. If a copy of its message may reach a worker, `dedup_key` is given, and keeps the copy out.
-- An `already_accepted` call is not refused for lack of memory, as its caller has gone on.
-- Returns {status, the slots to send}. The status is 'joined', 'known', 'gone' (it has been and left) or 'full'.
--include lane
local lane, dedup_key = open_lane(KEYS, ARGV), KEYS[8]
local call, message, limit, max_waiting, dedup_ms = unpack(ARGV, 3)
local first_delivery, already_accepted = ARGV[8] == '1', ARGV[9] == '1'
local task_id = ARGV[10]

-- A broker or a result backend in the same Redis needs the last tenth, or the lanes could never drain.
local function nearly_full()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' or not string.find(info, 'maxmemory_policy:noeviction', 1, true) then return false end
  local function field(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
  local most = field('maxmemory')
  return most > 0 and field('used_memory') - field('mem_not_counted_for_evict') > most * 0.9
end

local function would_wait()
  return redis.call('HLEN', lane.slots) >= tonumber(limit) or is_paused(lane)
end

if already_accepted then even_if_full(lane.due) end
local earlier = dedup_key and redis.call('GET', dedup_key)
if redis.call('HEXISTS', lane.calls, call) == 1 then
  if dedup_key and not earlier then redis.call('SET', dedup_key, call, 'PX', dedup_ms) end
  return {'known', {}}
end
if earlier == call or (earlier and not first_delivery) then
  return {redis.call('HEXISTS', lane.calls, earlier) == 1 and 'known' or 'gone', {}}
end
if redis.call('LLEN', lane.waiting) >= tonumber(max_waiting) then return {'full', {}} end
if not already_accepted and would_wait() and nearly_full() then
  return redis.error_reply('OOM no more calls can wait in lanes, as over 90% of maxmemory is in use')
end

redis.call('HSET', lane.calls, call, message, 'limit', limit)
local entry = digits(lane.now) .. ':' .. call
redis.call('RPUSH', lane.waiting, entry)
remember_id(lane, task_id, entry)
if dedup_key then redis.call('SET', dedup_key, call, 'PX', dedup_ms) end
fill_slots(lane)
return {'joined', lane.handed}
