-- The calls that wait for one run limit. Each sleeps in its slot of a lane, and whoever is told to wake it sends it.
--   calls    sorted set: each call's name, by its arrival in microseconds
--   notes    hash: a name -> JSON, which has the call's `task` and `id`, and its `slot` once it sleeps
--   waking   set: the notes of calls that must be woken. A note stays until that is done, in case the waker dies.
--include clock
--include even_if_full

-- A limit's script has these three keys from `first` on. Its arguments start with a lease, and the longest sleep, in ms.
local function open_call_line(limit, keys, first, arguments)
  limit.calls, limit.notes, limit.waking = unpack(keys, first, first + 2)
  limit.lease, limit.longest_sleep, limit.to_wake = tonumber(arguments[1]), tonumber(arguments[2]), {}
  -- How long a call's turn is kept for it, in ms. It may be stuck behind other work, and the limit must not idle.
  limit.grace = 1000
  even_if_full(limit.calls)
  return limit
end

local function wake_later(limit, note)
  redis.call('SADD', limit.waking, note)
  limit.to_wake[#limit.to_wake + 1] = note
end

-- A worker that was frozen or cut off may act for a call that has since gone to sleep through another worker. Nothing
-- else would wake that call, so its note is never dropped or replaced without a wake. An old slot ignores the wake.
local function wake_if_asleep(limit, name, new_note)
  local note = redis.call('HGET', limit.notes, name)
  if note and note ~= new_note and cjson.decode(note).slot then wake_later(limit, note) end
end

local function add_call(limit, name, since, note)
  wake_if_asleep(limit, name, note)
  redis.call('ZADD', limit.calls, since, name)
  redis.call('HSET', limit.notes, name, note)
end

local function remove_call(limit, name)
  if redis.call('ZREM', limit.calls, name) == 0 then return end
  wake_if_asleep(limit, name)
  redis.call('HDEL', limit.notes, name)
end

-- Return the first call's name, its note and its arrival.
local function first_call(limit)
  while true do
    local name, since = unpack(redis.call('ZRANGE', limit.calls, 0, 0, 'WITHSCORES'))
    if not name then return end
    local note = redis.call('HGET', limit.notes, name)
    if note then return name, cjson.decode(note), tonumber(since) end
    remove_call(limit, name)
  end
end

local function wake_all_that_are_left(limit)
  limit.to_wake = redis.call('SRANDMEMBER', limit.waking, 200)
end

-- Return the reply of every limit's script: {result, the notes of the calls to wake, ms until the next look or -1}.
-- A worker that dies may leave its waking undone, so then the next look is within a third of a lease.
local function close_call_line(limit, result, look_ms)
  if redis.call('EXISTS', limit.calls, limit.waking) == 0 then return {result, {}, -1} end
  for _, key in ipairs({limit.calls, limit.notes, limit.waking}) do
    redis.call('PEXPIRE', key, digits(limit.longest_sleep + 2 * limit.lease))
  end
  local latest = redis.call('EXISTS', limit.waking) == 1 and limit.lease / 3 or limit.longest_sleep
  return {result, limit.to_wake, math.ceil(math.max(math.min(look_ms or math.huge, latest), 0))}
end

-- `lines` are sorted sets of calls, by arrival. Return {how many calls wait, the microseconds that the oldest has
-- waited, the notes of the first 20, how many threads wait, the end of a back-off in microseconds or 0}.
local function describe_call_line(limit, lines, threads, backs_off_until)
  local _, now = read_clock()
  local count, oldest, notes = 0, now, {}
  for _, line in ipairs(lines) do
    count = count + redis.call('ZCARD', line)
    oldest = math.min(oldest, tonumber(redis.call('ZRANGE', line, 0, 0, 'WITHSCORES')[2]) or now)
  end
  for _, name in ipairs(redis.call('ZRANGE', limit.calls, 0, 19)) do
    notes[#notes + 1] = redis.call('HGET', limit.notes, name) or nil
  end
  return {count, now - oldest, notes, threads, backs_off_until}
end
