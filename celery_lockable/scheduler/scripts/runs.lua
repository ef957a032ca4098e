--library scheduler_runs
-- Starting a call under all of its limits, and each way in which that start can end.
--include scheduler_lanes
-- Start a call, and return the entry that hands it to its worker. `message` is '' if that worker has the message.
local function start(call, token, message)
  local group, fence = group_of(call), next_number()
  close_batch(call)
  local has_waited = group.waits_for ~= nil
  call.token, call.taken = token or call.name .. '.' .. fence, {}
  for index, need in ipairs(group.needs) do
    local limit = open_limit(need.name)
    call.taken[index] = take_limit(need, call, has_waited)
    if limit.claim and limit.claim.call == call.name then limit.claim = nil end
    look_again(need)
  end
  if group.needs[1] then
    leave_limits_line(group)
    make_unready(group)
  end
  local was_first = not group.needs[1] or first_call(group) == call
  stop_waiting(call)
  if not was_first then place_group(group) end
  if call.expires_at then set_timer('E' .. call.name) end
  call.state, call.worker, call.host, call.started_at, call.fence = 'running', args.worker, args.host, now, fence
  set_timer('R' .. call.token, now + args.lease)
  return hand(call, 'start', message)
end

-- Try to start the call that a message names. Return its entry, or else 'later', 'ended' or 'forgotten'.
local function start_by_message(id, ticket, token)
  local call = open('calls', id)
  if not call then return is_forgotten(ticket) and 'forgotten' or 'ended' end
  if call.state ~= 'published' and call.state ~= 'waiting' then return 'ended' end
  local group = group_of(call)
  if group.route ~= 'serial' then uncount_message(call) end
  if not lane_lets_start(call) then return 'ended' end
  if call.state == 'published' then join_group(call) end
  local would_pass_others = group.route == 'taken' and group.needs[1] and first_call(group) ~= call
  if not (would_pass_others or find_obstacle(group, call)) then
    return start(call, token, (token or not call.items) and '' or nil)  -- a batch's message has only its first items
  end
  if not would_pass_others then place_group(group) end
  return 'later'
end

-- End a running call's lease, and free its limits. `refund` says that the body never began. A dead worker's permits are
-- left to lapse, as each has its own lease.
local function stop_running(call, refund, keeps_permits)
  for index, need in ipairs(keeps_permits and {} or group_of(call).needs) do
    free_limit(need, call, refund and call.taken[index] or nil)
    if refund or not need.interval then look_again(need) end
  end
  set_timer('R' .. call.token)
  if call.replaced then redis.call('SREM', base .. 'stopping', call.token) end
  call.state, call.taken, call.worker = 'delayed', nil, nil
end

-- If the attempt has sent a retry, give that retry its place and its slot. Return whether it had sent one.
local function pass_to_retry(call)
  local retry = call.retry and open('calls', call.retry)
  if not (retry and retry.state == 'delayed') then return false end
  retry.after, retry.place, retry.first_order = nil, call.place or call.order, call.first_order or call.order
  if retry.keeps_rank then retry.rank = call.rank end
  if call.has_slot then
    local got_at = redis.call('ZSCORE', key('slots', call.lane), call.name)
    leave_slot(call)
    take_slot(open_lane(call.lane), retry)
    if got_at then redis.call('ZADD', key('slots', call.lane), got_at, retry.name) end
  end
  if call.replaced then
    end_unrun(retry, 'replaced')
  elseif retry.due_at > now then
    delay(retry, 'retry', retry.due_at - now)
  else
    resume(retry)
  end
  remove(call)
  return true
end

-- Make the call wait again, with its rank: for its turn at once, or first for `ms`, or for what it `awaits`.
-- A call that `is_settled` has been kept as failed or has paused its lane, so its next run is another call.
local function run_again(call, ms, awaits, why)
  if call.is_settled then return remove(call) end
  if call.replaced then return end_unrun(call, 'stopped') end
  if call.expires_at then set_timer('E' .. call.name, call.expires_at) end
  if ms then delay(call, why, ms, awaits) else resume(call) end
end

-- Note that a call which has begun must run again, and so may get a message anew.
local function count_redelivery(call)
  call.redeliveries, call.copies = (call.redeliveries or 0) + 1, nil
end

-- A worker reports how a start has ended: 'done', 'again' (requeued), 'died', or 'back' if the body never began.
-- Return 'ok', or else 'late' if the start had ended already, 'lapsed' if the call has also been recorded as lost with
-- its worker, or 'forgotten' if Redis has lost the call. After any of these, the worker releases the permits itself.
local function end_start(report)
  local call, how = call_started_as(report.token), report.how
  local status = call and call.state == 'running' and 'ok' or 'late'
  if call and call.state == 'ending' and call.why == 'died' and how ~= 'died' then  -- its worker was only slow
    withdraw_chore(call)
    call.state = 'delayed'
  elseif call and call.state == 'running' then
    stop_running(call, how == 'back')
  else
    if call then return status end
    return is_forgotten(report.ticket) and 'forgotten' or redis.call('ZSCORE', base .. 'given-up', report.token) and 'lapsed' or status
  end
  if pass_to_retry(call) then return status end
  if call.has_no_message or (how == 'done' and not call.gave_in) then
    remove(call)
  elseif how == 'died' then
    end_unrun(call, 'died')
  else
    if how == 'again' then count_redelivery(call) end
    run_again(call, report.ms, report.awaits, report.why)
  end
  return status
end
