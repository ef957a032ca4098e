--library rate_value
--include scheduler_records
--include rate
-- Return the interval and the burst that the code last gave a rate, for when the rate's own state has expired.
local function codes_value(rate, need)
  if rate.override and rate.override.code then return rate.override.code, rate.override.code_burst end
  local value = open_limit(need.name).value or need
  return value.interval, value.burst
end


--library scheduler_limits
-- Run limits, as the scheduler uses them. A `need` is one limit of a group: its `name`, and either the `permits` of
-- a lock or semaphore with their `lease`, or a rate's `interval` and `burst`.
--
-- Threads share these limits, but their scripts know nothing of calls. So while calls wait for a lock or a semaphore,
-- one `entry` stands for them all in the threads' line, first or second. That makes threads and calls take turns.
--include rate_value
--include semaphore
-- By name, the rates and semaphores that this script has read, each with the `need` that it was read for.
local shared = {}

local function stand_among_threads(limit, permits, place)
  redis.call('ZADD', permits.line, place, limit.entry)
  redis.call('ZADD', permits.waiters, digits(now + 2 * GRACE_MS), limit.entry)
  if redis.call('PTTL', permits.line) < 2 * GRACE_MS then
    redis.call('PEXPIRE', permits.line, 2 * GRACE_MS)
    redis.call('PEXPIRE', permits.waiters, 2 * GRACE_MS)
  end
end

-- Return the first thread in line, and its place.
local function first_thread(limit, permits)
  local found = redis.call('ZRANGE', permits.line, 0, 1, 'WITHSCORES')
  local at = found[1] == limit.entry and 3 or 1
  return found[at], tonumber(found[at + 1])
end

-- Give the free permits to the threads that stand before the calls, and note whether any is left there.
local function serve_threads(limit, permits)
  while true do
    local waiter = redis.call('ZRANGE', permits.line, 0, 0)[1]
    permits.thread_is_first = waiter ~= nil and waiter ~= limit.entry
    if not permits.thread_is_first then return end
    local deadline = tonumber(redis.call('ZSCORE', permits.waiters, waiter))
    if deadline then
      local fence, token = grant(permits, waiter, deadline)
      if not fence then return end
      hand_over(waiter, wake_list(permits, token), fence, deadline)
      permits.taken, permits.has_changed = permits.taken + 1, true
    end
    leave_line(permits, waiter)
  end
end

local function let_a_thread_go_first(limit, permits)
  local thread, place = first_thread(limit, permits)
  limit.offered_at = nil
  if not (thread and limit.entry) then return end
  stand_among_threads(limit, permits, string.format('%.1f', place + 0.5))
  serve_threads(limit, permits)
end

local function open_shared(need)
  local found, start = shared[need.name], keys_of_limit(need.name)
  if found then return found end
  if need.interval then
    found = open_rate(rate_keys(start), micros)
    found.first_thread = redis.call('ZRANGE', found.threads, 0, 0)[1]
    if not found.interval then take_codes_value(found, codes_value(found, need)) end
  else
    local limit = open_limit(need.name)
    found = open_semaphore({start .. 'leases', start .. 'records', start .. 'waiters', start .. 'line', start .. 'override',
      start .. 'wake:calls'}, 'calls')
    if found.override and not found.override.code then note_codes_value(start .. 'override', found.override, tonumber(need.permits)) end
    remove_lapsed(found)
    if limit.entry and redis.call('ZSCORE', found.leases, 'calls') then  -- a thread has handed the calls a permit
      remove_lease(found, 'calls')
      redis.call('DEL', found.wake)
      stand_among_threads(limit, found, 0)
      found.has_changed = true
    end
    found.taken = redis.call('ZCARD', found.leases)
    serve_threads(limit, found)
  end
  found.need, shared[need.name] = need, found
  return found
end

-- Return whether an operator has stopped all starts under the limit.
local function is_stopped(need)
  local override = open_shared(need).override
  return open_limit(need.name).paused or (override and override.value == 0)
end

-- Return the ms until the limit has room for a call: 0 if it has now, and infinity if a permit must be released or an
-- operator must act.
local function wait_for_room(need, call)
  local it, cost = open_shared(need), cost_of(call, need)
  if is_stopped(need) then return math.huge end
  if not need.interval then return not it.thread_is_first and has_room(it, need.permits, it.taken) and 0 or math.huge end
  local threads_turn = time_for_others(it, cost, it.first_thread and it.last == 'call' and 1 or 0, cost_of_thread(it.first_thread))
  return math.max(next_start(it, cost) + threads_turn - micros, 0) / 1000
end

-- Return how many calls like this one the limit could start now.
local function room_in(need, call)
  local it, cost = open_shared(need), cost_of(call, need)
  if wait_for_room(need, call) > 0 then return 0 end
  if need.permits == 'read' or cost == 0 then return math.huge end
  if need.interval then return math.max(math.floor((it.burst - math.max(it.paid - micros, 0) / it.interval) / cost), 1) end
  return (it.override and it.override.value or tonumber(need.permits) or 1) - it.taken
end

-- Take the limit for a call that starts. Return a permit's fence, or what a rate has been paid up to.
local function take_limit(need, call, has_waited)
  local it = open_shared(need)
  it.has_changed = true
  if need.interval then
    count_start(it, 'call', cost_of(call, need), has_waited)
    return digits(it.paid)
  end
  local fence = next_fence(it.records, micros)
  local record = {host = args.host, since = now, fence = fence, state = not tonumber(need.permits) and need.permits or nil,
    task = call.task, id = call.task_id}
  put_lease(it, call.token, record, now + (need.lease or args.lease))
  it.taken = it.taken + 1
  let_a_thread_go_first(open_limit(need.name), it)
  return fence
end

-- Free a call's permit, or refund its start at a rate. `taken` is what `take_limit` returned, if the body never began.
-- A start is refunded only if none has followed it.
local function free_limit(need, call, taken)
  if need.interval and not taken then return end
  local it = open_shared(need)
  it.has_changed = true
  if need.interval then
    if digits(it.paid) == taken then it.paid = it.paid - math.floor(cost_of(call, need) * it.interval) end
  elseif redis.call('ZREM', it.leases, call.token) == 1 then
    redis.call('HDEL', it.records, call.token)
    it.taken = it.taken - 1
    serve_threads(open_limit(need.name), it)
  end
end

-- Tell the threads whether calls wait. Return when to look at the limit again, if that is sooner than `look_at`.
-- The calls keep a free permit from a thread for only a second, as that thread may hold a lock that they need.
local function close_permits(limit, permits, calls_wait, look_at)
  local entry = calls_wait and 'calls ' .. permits.need.permits .. ' ' .. cjson.encode({base, limit.name}) or nil
  local place = limit.entry and redis.call('ZSCORE', permits.line, limit.entry)
  if limit.entry and limit.entry ~= entry then leave_line(permits, limit.entry) end
  local had_entry = limit.entry
  limit.entry = entry
  local thread, threads_place = first_thread(limit, permits)
  if entry then
    stand_among_threads(limit, permits, place or thread and string.format('%.1f', threads_place + 0.5) or 0)
    look_at = math.min(look_at, now + GRACE_MS)
  elseif had_entry then
    serve_threads(limit, permits)
  end
  if entry and thread and not permits.thread_is_first and has_room(permits, string.match(thread, '^%S+ (%S+)'), permits.taken) then
    limit.offered_at = limit.offered_at or now
    if now >= limit.offered_at + GRACE_MS then let_a_thread_go_first(limit, permits) end
  else
    limit.offered_at = nil
  end
  if permits.has_changed then close_lease_set(permits) end
  return math.min(look_at, (limit.offered_at or math.huge) + GRACE_MS)
end

local function close_rate(rate, calls_wait, look_at)
  local calls_until = calls_wait and (math.min(look_at, now + args.lease) + 2 * GRACE_MS) * 1000 or 0
  if rate.has_changed or calls_wait or rate.calls_until > micros then
    rate.calls_until = calls_until
    save_rate(rate)
  end
  return look_at
end
