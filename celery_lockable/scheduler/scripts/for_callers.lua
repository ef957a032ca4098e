--script scheduler/cancel
-- End the call with this `task_id`, unless it has started. A repeat with the same `request` succeeds again.
-- With `withdraws`, the call `id` is removed unrecorded, as its caller could not publish it.
-- Returns as `close` does. The `status` is 'cancelled', 'started' or 'unknown'.
--include scheduler_close
local task_id, request = args.task_id, args.request

even_if_full(base .. 'timers')
local call = open('calls', args.id or redis.call('HGET', base .. 'ids', task_id) or '')
local earlier = call and call.earlier and open('calls', call.earlier)
local status = 'cancelled'
if not call or call.has_no_message then
  status = 'unknown'
elseif call.state == 'ending' and call.cancelled_by and (call.cancelled_by == request or call.job) then
  call.cancelled_by = request
  hand_chore(call)
elseif call.state == 'running' or call.state == 'ending' or (earlier and earlier.state == 'running' and not args.withdraws) then
  status = 'started'
elseif args.withdraws then
  withdraw(call)
else
  call.cancelled_by = request
  end_unrun(call, 'cancelled')
end
return close({status = status})


--script scheduler/change_lane
-- Pause a lane or resume it, if `paused` is given. A resume also ends a back-off, and `back_off_ms` begins one. Then go
-- on with the lane's work: see `fill` and `fit_to_limit`.
-- Returns as `close` does. The `status` is 'changed' or 'same', and `unfinished` says that more is left to do.
--include scheduler_debounce
--include scheduler_close
local name, paused, back_off_ms = args.lane, args.paused, args.back_off_ms

even_if_full(base .. 'timers')
local lane = open_lane(name)
if back_off_ms then lane.backs_off_until = math.max(lane.backs_off_until or 0, now + back_off_ms) end
local has_changed = paused ~= nil and paused ~= (lane.paused or false)
if has_changed then lane.paused = paused or nil end
if paused == false then
  has_changed = has_changed or (lane.backs_off_until or 0) > now
  lane.failure, lane.backs_off_until, lane.waking = nil, nil, '0'
  resume_bursts(lane)
end
set_timer('B' .. name, (lane.backs_off_until or 0) > now and lane.backs_off_until)
lanes_to_fill[name] = true
local has_more_slots_to_take = fit_to_limit(lane) and is_over_its_limit(lane)
local is_unfinished = fill_lanes() or has_more_slots_to_take
return close({status = has_changed and 'changed' or 'same', unfinished = is_unfinished})


--script scheduler/pause_limit
-- Let no call take the limit `name` while it is `paused`, or end that. Threads may take it all the same.
-- Returns as `close` does. The `status` is 'changed' or 'same'.
--include scheduler_close
local name, paused = args.name, args.paused

even_if_full(base .. 'timers')
local limit = open_limit(name)
local has_changed = paused ~= (limit.paused or false)
limit.paused = paused or nil
look_again_at(name)
return close({status = has_changed and 'changed' or 'same'})


--script scheduler/set_limit
-- Give the rate, semaphore or lane `name` an `override`, or without one give it back the code's value. The name has its
-- `kind` in front. Returns as `close` does. The `status` is 'changed', or 'same' if there was nothing to reset.
-- `unfinished` says that a lane has more slots to take back, which `change_lane` goes on with.
--include scheduler_lanes
--include scheduler_close
local kind, name, override = args.kind, args.name, args.override

even_if_full(base .. 'timers')
local has_changed = redis.call(override and 'SADD' or 'SREM', base .. 'overrides', name) == 1 or override
if override then override.at = now end

local function change_lane(lane)
  lane.override, lanes_to_fill[lane.name] = override, true
  return fit_to_limit(lane) and is_over_its_limit(lane)
end

-- Return the permits that a semaphore's first waiter asks for, or else a call that holds it or has a message out.
local function permits_in_code(start)
  local waiter = first_of(start .. 'line')
  if waiter then return tonumber(string.match(waiter, ' (%S+)')) end
  local call = open('calls', first_of(key('out', name)) or call_name_in(first_of(start .. 'leases') or ''))
  local need = call and need_of(group_of(call), name)
  return need and tonumber(need.permits)
end

local function change_run_limit(limit, start)
  local earlier, rate = read_override(start .. 'override'), kind == 'rate' and open_rate(rate_keys(start), micros)
  local code, code_burst = earlier and earlier.code, earlier and earlier.code_burst
  if rate and not earlier then code, code_burst = rate.interval, rate.burst end
  if rate and limit.value and not code then code, code_burst = limit.value.interval, limit.value.burst end
  if not (rate or code) then code = permits_in_code(start) end
  if override then
    override.code, override.code_burst = code, code_burst
    redis.call('SET', start .. 'override', cjson.encode(override))
  else
    redis.call('DEL', start .. 'override')
  end
  if rate and code then
    rate.override = override
    set_rate(rate, code, code_burst)
    save_rate(rate)
  end
  if limit.need or not rate then look_again(limit.need or {name = name}) end  -- that also serves waiting threads
end

local is_unfinished
if kind == 'lane' then
  is_unfinished = change_lane(open_lane(string.sub(name, #'lane:' + 1)))
else
  change_run_limit(open_limit(name), keys_of_limit(name))
end
return close({status = has_changed and 'changed' or 'same', unfinished = is_unfinished})


--script scheduler/report_cost
-- Correct the cost of a start under the rate `need` by so many `units`. That start was counted at `started_at`, in ms.
-- `request` names this report, so that sending it twice counts once. Returns as `close` does.
--include scheduler_close
local need, units, started_at, request = args.need, args.units, args.started_at, args.request

even_if_full(base .. 'timers')
if redis.call('SET', key('reported', request), 1, 'NX', 'PX', args.lease) then
  local rate = open_shared(need)
  correct_cost(rate, units, started_at)
  rate.has_changed = true
end
return close({})


--script scheduler/purge
-- End those of the calls `ids` that came `before` the purge began and have not started. `spares_ready` leaves the calls
-- that wait only for a worker. A purged call that nobody is recording is handed out again. `lane` has listed the ids.
-- Returns as `close` does. `left` has the ids to ask about again: another process has them, or they were too large.
--include scheduler_close
local ids, before, spares_ready, lane_name = args.ids, tonumber(args.before), args.spares_ready, args.lane

even_if_full(base .. 'timers')
local left, bytes = {}, 0

local function is_purged(call)
  if call.state == 'ending' then return call.why == 'purged' end
  local is_ready = call.state == 'published' or (call.state == 'waiting' and not group_of(call).needs[1])
  local came_at = call.opened_at and call.opened_at * 1000 or tonumber(call.order)
  return call.state ~= 'running' and not call.has_no_message and came_at <= before and not (spares_ready and is_ready)
end

local function is_being_recorded(call)
  return call.state == 'ending' and not call.job and is_live(base .. 'timers', 'J' .. call.name, now)
end

for _, id in ipairs(ids) do
  local call = open('calls', id)
  if not call and lane_name then
    local lane = open_lane(lane_name)
    lane.parked = lane.parked - redis.call('ZREM', key('parked', lane_name), id)
    lane.endings = lane.endings - redis.call('ZREM', key('purged', lane_name), id)
  elseif not (call and is_purged(call)) then
    -- It has ended, or stays.
  elseif bytes >= 1000000 or is_being_recorded(call) or (call.after and call.state ~= 'ending') then
    left[#left + 1] = id
  else
    if call.state == 'ending' then hand_chore(call) else end_unrun(call, 'purged') end
    bytes = bytes + #handed_messages[#handed_messages]
  end
end
return close({left = left})


--script scheduler/known_ids
-- Returns those of the task ids that have a call in the scheduler.
--include scheduler_records
local task_ids = args.task_ids

local known = {}
for _, task_id in ipairs(task_ids) do
  if redis.call('HEXISTS', base .. 'ids', task_id) == 1 then known[#known + 1] = task_id end
end
return known


--script scheduler/back_off
-- Let nothing start under the rate `name` for `ms`, unless it backs off for longer already. Without `ms`, end that.
-- Returns as `close` does. The `status` is 'changed' or 'same'.
--include scheduler_close
local name, ms = args.name, args.ms

even_if_full(base .. 'timers')
local rate = open_rate(rate_keys(keys_of_limit('rate:' .. name)), micros)
local was_backing_off = rate.backs_off_until > micros
rate.backs_off_until = ms and math.max(rate.backs_off_until, micros + ms * 1000) or 0
if ms or was_backing_off then save_rate(rate) end

-- Operators find the rates that back off in this set.
local listed = base .. 'back-offs'
redis.call('ZADD', listed, digits(rate.backs_off_until / 1000), name)
redis.call('ZREMRANGEBYSCORE', listed, '-inf', digits(now))
local last = redis.call('ZRANGE', listed, -1, -1, 'WITHSCORES')[2]
if last then redis.call('PEXPIREAT', listed, digits(tonumber(last))) end

look_again_at('rate:' .. name)
return close({status = (ms or was_backing_off) and 'changed' or 'same'})


--script scheduler/wake
-- Wake the first of the calls that await what has ended, or `all`. `leader` says whom joined calls now follow.
-- Returns as `close` does.
--include scheduler_close
local awaits, all, leader = args.awaits, args.all, args.leader

even_if_full(base .. 'timers')
if leader and redis.call('EXISTS', key('awaiting', awaits)) == 1 then redis.call('HSET', base .. 'leaders', awaits, leader) end
wake_awaiting(awaits, all)
return close({})
