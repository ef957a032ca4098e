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
-- its worker, 'gone' if the call has ended in another way, or 'forgotten' if Redis has lost the call. After any of
-- these, the worker releases the permits itself.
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
    if is_forgotten(report.ticket) then return 'forgotten' end
    if redis.call('ZSCORE', base .. 'given-up', report.token) then return 'lapsed' end
    return open('calls', call_name_in(report.token)) and status or 'gone'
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


--script scheduler/start
-- The owner of a serial queue asks to start the call `id` under `token`, which makes asking twice safe. The call waits
-- in that worker, so a refusal leaves it in line, and the owner asks again.
-- Returns as `close` does. The `status` is 'started', 'later', 'ended', 'forgotten', or 'parked' if its lane has taken
-- the call back. 'later' comes with `wait`.
--include scheduler_runs
--include scheduler_close
local id, ticket, token = args.id, args.ticket, args.token

even_if_full(base .. 'timers')
local call, reply = open('calls', id), {status = 'started'}
if call and call.state == 'running' and call.token == token then
  hand(call, 'start', '')
elseif not token then  -- it only asks whether its message is still good
  local is_waiting = call and (call.state == 'published' or call.state == 'waiting')
  reply.status = is_waiting and 'later' or not call and is_forgotten(ticket) and 'forgotten' or 'ended'
  reply.redeliveries = call and call.redeliveries or nil
  if is_waiting then
    close_batch(call)
    hand(call, 'start', not call.items and '' or nil)  -- a batch's message has only its first items
  end
else
  if call then group_of(call).route = 'serial' end  -- its sender may lack the setting
  local answer = start_by_message(id, ticket, token)
  if answer == 'later' then
    local obstacle = find_obstacle(group_of(call), call)  -- none, if the refusal has won it precedence
    if obstacle then reply.wait, reply.waits_for = math.min(wait_for_room(obstacle, call), args.lease), obstacle.name end
    if call.has_no_message then set_timer('C' .. id, now + args.lease) end
  end
  if call and (call.state == 'parked' or call.state == 'delayed') then answer = 'parked' end
  if type(answer) == 'string' then reply.status = answer end
end
return close(reply)


--script scheduler/end
-- Report the end of one start, outside a worker's step: see `end_start`. `message`, if given, replaces the stored one.
-- Returns as `close` does, with the `status` that `end_start` gives.
--include scheduler_runs
--include scheduler_close
local report, message = args.report, ARGV[2]

even_if_full(base .. 'timers')
local call = call_started_as(report.token)
if call and call.state == 'running' then
  if message ~= '' then redis.call('HSET', base .. 'messages', call.name, message) end
  if report.leader then redis.call('HSET', base .. 'leaders', report.awaits, report.leader) end
end
local status = end_start(report)
if report.leader and redis.call('EXISTS', key('awaiting', report.awaits)) == 0 then
  redis.call('HDEL', base .. 'leaders', report.awaits)
end
return close({status = status})


--script scheduler/chore_done
-- A chore for the call `id` is done: its message is published, or its ending is recorded. For a call whose worker died
-- under `token`, `again` says that it must run again instead. `failed` leaves the chore to a worker.
-- Returns as `close` does.
--include scheduler_runs
--include scheduler_close
local id, kind, token = args.id, args.kind, args.token

even_if_full(base .. 'timers')
local call = open('calls', id)
-- A message may be used up before its publisher reports, and by then the call may have a chore for the next one.
local is_last_copy = call and call.out and not call.job and (call.copies or 0) <= args.copies + 1
local is_current = call and call.token == token and (kind == 'record') == (call.state == 'ending') and (kind == 'record' or is_last_copy)
if not is_current then
  -- The call has moved on.
elseif args.failed then
  post_chore(call)
elseif kind == 'publish' then
  withdraw_chore(call)
  -- No worker takes such a call from Redis, so only another message makes up for one that is purged or lost.
  if group_of(call).route ~= 'taken' then set_timer('J' .. id, now + args.period + args.lease) end
elseif args.again and call.why == 'died' then
  withdraw_chore(call)
  call.state = 'delayed'
  count_redelivery(call)
  run_again(call)
elseif not args.again then
  if call.why == 'died' and not (call.replaced or call.is_settled) then  -- its worker may yet report that the body never began
    redis.call('ZADD', base .. 'given-up', digits(now), token)
    redis.call('ZREMRANGEBYRANK', base .. 'given-up', 0, -1001)
    redis.call('PEXPIRE', base .. 'given-up', digits(math.max(args.period, args.lease)))
  end
  remove(call)
end
return close({})
