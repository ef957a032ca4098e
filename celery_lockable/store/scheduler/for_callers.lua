--script scheduler/cancel
-- End the call with this `task_id`, unless it has started. A repeat with the same `request` succeeds again.
-- With `withdraws`, the call `id` is removed unrecorded, as its caller could not publish it.
-- Returns as `close` does. The `status` is 'cancelled', 'started' or 'unknown'.
--include scheduler_runs
--include scheduler_close
local task_id, request = args.task_id, args.request

even_if_full(base .. 'timers')
local call = open('calls', args.id or redis.call('HGET', base .. 'ids', task_id) or '')
local earlier = call and call.earlier and open('calls', call.earlier)
local status = 'cancelled'
if not call or call.has_no_message then
  status = 'unknown'
elseif call.state == 'ending' and call.cancelled_by and (call.cancelled_by == request or call.job) then
  withdraw_job(call)
  call.cancelled_by = request
  hand_job(call)
elseif call.state == 'running' or call.state == 'ending' or (earlier and earlier.state == 'running' and not args.withdraws) then
  status = 'started'
elseif args.withdraws then
  stop_waiting(call)
  remove(call)
else
  call.cancelled_by = request
  end_unrun(call, 'cancelled')
end
finish_pending_work()
return close({status = status})


--script scheduler/change_lane
-- Pause a lane or resume it, if `paused` is given. Then go on with its work: see `fill`.
-- Returns as `close` does. The `status` is 'changed' or 'same', and `unfinished` says that more is left to do.
--include scheduler_lanes
--include scheduler_close
local name, paused = args.lane, args.paused

even_if_full(base .. 'timers')
local lane = open_lane(name)
local has_changed = paused ~= nil and paused ~= (lane.paused or false)
if has_changed then lane.paused = paused or nil end
if paused == false then
  calls_in_slots(lane)  -- which frees the slot of a record that has been set aside
  for _, id in pairs(lane.bursts) do
    if not redis.call('ZSCORE', base .. 'timers', 'C' .. id) then set_timer('C' .. id, now) end
  end
end
lanes_to_fill[name] = true
local is_unfinished = finish_pending_work()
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
if limit.need then look_again(limit.need) end
finish_pending_work()
return close({status = has_changed and 'changed' or 'same'})


--script scheduler/purge
-- End some of the calls that were parked in a lane, or in a burst under its key, by the time `before` (at first, now).
-- The calls that an interrupted purge has not recorded are handed out again first.
-- Returns as `close` does, with that `before`.
--include scheduler_lanes
--include scheduler_close
local name, before = args.lane, args.before or next_number()

even_if_full(base .. 'timers')
local lane, bytes = open_lane(name), 0
local ids = redis.call('ZRANGE', key('purged', name), 0, BATCH - 1)
if not ids[1] then ids = redis.call('ZRANGEBYSCORE', key('parked', name), '-inf', before, 'LIMIT', 0, BATCH) end
for _, id in pairs(args.before and {} or lane.bursts) do table.insert(ids, 1, id) end
for _, id in ipairs(ids) do
  local call = open('calls', id)
  if not call then
    lane.parked = lane.parked - redis.call('ZREM', key('parked', name), id)
    lane.endings = lane.endings - redis.call('ZREM', key('purged', name), id)
  elseif bytes < 1000000 or call.why == 'burst' then
    if call.state == 'ending' then
      withdraw_job(call)
      hand_job(call)
    else
      end_unrun(call, 'purged')
    end
    bytes = bytes + #handed_messages[#handed_messages]
  end
end
finish_pending_work()
return close({before = before, unfinished = #ids > 0})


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
local start = args.limits .. '{rate:' .. name .. '}:'
local rate = open_rate(start .. 'state', start .. 'threads', start .. 'deadlines', micros)
local was_backing_off = rate.backs_off_until > micros
rate.backs_off_until = ms and math.max(rate.backs_off_until, micros + ms * 1000) or 0
if ms or was_backing_off then save_rate(rate) end

-- Operators find the rates that back off in this set.
local listed = base .. 'back-offs'
redis.call('ZADD', listed, digits(rate.backs_off_until / 1000), name)
redis.call('ZREMRANGEBYSCORE', listed, '-inf', digits(now))
local last = redis.call('ZRANGE', listed, -1, -1, 'WITHSCORES')[2]
if last then redis.call('PEXPIREAT', listed, digits(tonumber(last))) end

local limit = open('limits', 'rate:' .. name)
if limit and limit.need then look_again(limit.need) end
finish_pending_work()
return close({status = (ms or was_backing_off) and 'changed' or 'same'})


--script scheduler/burst_id
-- Returns the task id of the burst that `task` has open under `name`, or nil.
--include scheduler_records
local name, task = args.key, args.task

local call = open('calls', open_lane(name).bursts[task] or '')
return call and call.task_id or false


--script scheduler/expect
-- Remember which call of a lane is the newest for `ms`, as a call that replaces others may take that long to come.
-- An `ms` of 0 says that it has come. Without a `lane`, nothing is noted. Returns a time of sending, on Redis's clock.
--include scheduler_records
local lane, task_id, ms = args.lane, args.task_id, args.ms

even_if_full(base .. 'timers')
if lane then
  local newest, expected = key('newest', lane), key('expected', lane)
  if ms > 0 then
    redis.call('SADD', expected, task_id)
    redis.call('SET', newest, '0 ', 'NX')
    for _, each in ipairs({newest, expected}) do
      if redis.call('PTTL', each) < ms then redis.call('PEXPIRE', each, digits(ms)) end
    end
  elseif redis.call('SREM', expected, task_id) == 1 and redis.call('EXISTS', expected) == 0 then
    redis.call('PEXPIRE', newest, args.lease)
  end
end
local sent = next_number()
save_records()
return sent
