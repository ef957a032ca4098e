-- The steps that every way into a lane shares.
--include lane

-- Return 'known' if a copy of the message is in the lane, or 'gone' if one has been and left.
-- If a copy may reach a worker, `dedup_key` is given. A `first_delivery` is a new call, whatever had that key before.
local function find_copy(lane, call, dedup_key, dedup_ms, first_delivery)
  local earlier = dedup_key and redis.call('GET', dedup_key)
  if redis.call('HEXISTS', lane.calls, call) == 1 then
    if dedup_key and not earlier then redis.call('SET', dedup_key, call, 'PX', dedup_ms) end
    return 'known'
  end
  if earlier == call or (earlier and not first_delivery) then
    return redis.call('HEXISTS', lane.calls, earlier) == 1 and 'known' or 'gone'
  end
end

-- Return the call's entry for the waiting list.
local function store_call(lane, call, message, task_id, dedup_key, dedup_ms, parked_ms)
  local entry = (parked_ms or digits(lane.now)) .. ':' .. call
  redis.call('HSET', lane.calls, call, message)
  remember_id(lane, task_id, entry)
  if dedup_key then redis.call('SET', dedup_key, call, 'PX', dedup_ms) end
  return entry
end

-- A broker or a result backend in the same Redis needs the last tenth, or the lanes could never drain.
local function is_nearly_full()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' or not string.find(info, 'maxmemory_policy:noeviction', 1, true) then return false end
  local most = tonumber(string.match(info, '\nmaxmemory:(%d+)')) or 0
  local used = string.match(info, '\nused_memory:(%d+)') - (string.match(info, '\nmem_not_counted_for_evict:(%d+)') or 0)
  return most > 0 and used > most * 0.9
end

local function refuse_for_memory()
  return redis.error_reply('OOM no more calls can wait in lanes, as over 90% of maxmemory is in use')
end

-- The newest call is known by "<when it was sent> <its group>". That is kept in the lane's `field`, and for a lease in
-- the key `newest`, as an older call may come after the lane has emptied. Return the time and the group.
local function read_newest(lane, newest, field)
  local sent_at, group = string.match(redis.call('HGET', lane.calls, field) or redis.call('GET', newest) or '', '^(%S+) (.*)')
  return tonumber(sent_at) or 0, group
end

local function note_newest(lane, newest, field, sent_at, group)
  local text = string.format('%.6f ', math.max(sent_at, (read_newest(lane, newest, field)))) .. group
  redis.call('HSET', lane.calls, field, text)
  redis.call('SET', newest, text, 'PX', digits(math.max(redis.call('PTTL', newest), lane.lease)))
end
