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


--script scheduler/leave
-- Take a worker off the lists of the `queues` that it stops serving.
-- Returns as `close` does. `nudges` lists the queues that have calls and now no worker, and so need a message.
--include scheduler_close
local queues = args.serves

even_if_full(base .. 'timers')
local nudges = {}
for _, queue in ipairs(queues) do
  redis.call('ZREM', key('workers', queue), args.worker)
  redis.call('ZREM', key('workers:idle', queue), args.worker)
  if args.is_final and redis.call('HEXISTS', base .. 'queues', queue) == 1 and not has_workers(queue) then
    redis.call('HSET', base .. 'nudged', queue, digits(now))
    nudges[#nudges + 1] = queue
  end
  queues_to_wake[queue] = true
end
if args.is_final then redis.call('PEXPIRE', key('workers:last-step', args.worker), args.lease) end
return close({nudges = nudges})


--script scheduler/needs_a_worker
-- Returns 1 if a worker of this `broker`, which reads these `queues`, has anything to do. Otherwise it returns nil.
-- That is so if one of its queues has calls, if its broker has chores, or if a timer is so late that nobody keeps time.
--include scheduler_records
local broker, queues = args.broker, args.queues

local _, due = first_of(base .. 'timers')
if due and now > due + 2 * GRACE_MS then return 1 end
local brokers = redis.call('SMEMBERS', key('workers:brokers', broker))
table.insert(brokers, broker)
for _, name in ipairs(brokers) do
  if redis.call('EXISTS', key('to-record', name), key('to-publish', name)) > 0 then return 1 end
  for _, queue in ipairs(queues) do
    if redis.call('HEXISTS', base .. 'queues', name .. '/' .. queue) == 1 then return 1 end
  end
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


--script scheduler/wake
-- Wake the first of the calls that await what has ended, or `all`. `leader` says whom joined calls now follow.
-- Returns as `close` does.
--include scheduler_close
local awaits, all, leader = args.awaits, args.all, args.leader

even_if_full(base .. 'timers')
if leader and redis.call('EXISTS', key('awaiting', awaits)) == 1 then redis.call('HSET', base .. 'leaders', awaits, leader) end
wake_awaiting(awaits, all)
return close({})
