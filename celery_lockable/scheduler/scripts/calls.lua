--library scheduler_calls
-- A call's life. Each function here makes one change of its `state`:
--   delayed      it waits for a time, for the call or lock that it `awaits`, or for the attempt that it comes `after`
--   parked       it waits in its lane for a slot
--   published    it could start when it was made, and is left to its message for now
--   waiting      it is in its group. Operators see it as blocked or ready, as that group is.
--   running      it is leased to a worker under its `token`, and holds all of its limits
--   ending       it will not run, and someone must record `why`
-- A group's `route` says how its calls reach a worker: 'taken' from Redis, 'published' once ready, or 'serial'.
--
-- A chore is what Redis cannot do itself: publishing a call's message, or recording its ending. Whoever is handed one
-- has a lease in which to report it done. Until then, the field `job` names the sorted set in which the chore waits.
--include scheduler_groups
--include scheduler_failed
--include open_batches
-- What the script hands to its caller: calls, and their messages in the same order.
local handed, handed_messages = {}, {}

local function set_expiry_of(call, expires_at)
  call.expires_at = expires_at
  set_timer('E' .. call.name, expires_at)
end

local function group_of(call)
  return open('groups', call.group)
end

local function call_name_in(token)
  return string.match(token, '^(.*)%.') or ''
end

-- Return the call whose latest start is `token`. It may have stopped running since.
local function call_started_as(token)
  local call = open('calls', call_name_in(token))
  return call and call.token == token and call or nil
end

local function ticket_of(call)
  return call.order .. '-' .. call.life
end

-- Return the first and the last arrival in one life of Redis. A ticket is "<arrival>-<life>", and the life is Redis's
-- replication id, which changes with each restart and failover. The hash `state` keeps these arrivals, so they are lost
-- or rolled back together with the calls.
local function arrivals_in(life)
  local first, last = string.match(redis.call('HGET', base .. 'state', 'life:' .. life) or '', '(%d+) (%d+)')
  return tonumber(first), tonumber(last)
end

local function is_forgotten(ticket)
  local order, life = string.match(ticket or '', '^(%d+)-(%w+)$')
  if not order then return false end
  local first, last = arrivals_in(life)
  return not first or tonumber(order) < first or tonumber(order) > last
end

-- Add a call and its message to the script's reply, for the caller to 'start', 'publish' or 'record'.
local function hand(call, kind, message)
  local group = group_of(call)
  handed[#handed + 1] = {kind = kind, id = call.name, ticket = ticket_of(call), token = call.token, task = call.task,
    task_id = call.task_id, queue = group.queue, broker = group.broker, lane = call.lane, burst = call.burst,
    why = call.why, copies = call.copies, redeliveries = call.redeliveries, acks_late = call.acks_late,
    started_at = call.started_at, awaited = call.awaited, leader = call.leader, place = call.place or call.order,
    keep_ms = call.keep_ms, pauses = call.pauses, has_failed = call.error and true, confirm = group.route ~= 'taken' or nil,
    taken = call.taken, fence = call.taken and call.fence}
  handed_messages[#handed] = message or redis.call('HGET', base .. 'messages', call.name) or ''
  return handed[#handed]
end

-- Take back a call's chore, whoever has it.
local function withdraw_chore(call)
  if call.job then redis.call('ZREM', base .. call.job, call.name) end
  call.job = nil
  set_timer('J' .. call.name)
end

-- Give a call's chore to the script's caller.
local function hand_chore(call)
  withdraw_chore(call)
  set_timer('J' .. call.name, now + args.lease)
  hand(call, call.state == 'ending' and 'record' or 'publish')
  if call.state ~= 'ending' then call.copies = (call.copies or 0) + 1 end
end

-- Leave a call's chore for any worker of its broker. An ending goes to its own queue's workers if it has any, as they
-- know the task.
local function post_chore(call)
  local group = group_of(call)
  withdraw_chore(call)
  local is_ending = call.state == 'ending'
  local workers = is_ending and has_workers(group.queue) and group.queue or group.broker
  call.job = (is_ending and 'to-record:' or 'to-publish:') .. workers
  redis.call('ZADD', base .. call.job, next_number(), call.name)
  if workers ~= group.broker then set_timer('J' .. call.name, now + args.lease) end
  queues_to_wake[workers] = true
end

-- Note at each of the call's limits that it has a message `out`. The score is 1 if the call is left to its message.
local function count_message(call)
  call.out = true
  for _, need in ipairs(group_of(call).needs) do
    redis.call('ZADD', key('out', need.name), call.state == 'published' and 1 or 0, call.name)
  end
end

local function uncount_message(call)
  if not call.out then return end
  call.out = nil
  withdraw_chore(call)
  for _, need in ipairs(group_of(call).needs) do redis.call('ZREM', key('out', need.name), call.name) end
end

local function has_room_for_a_message(group, call)
  for _, need in ipairs(group.needs) do
    if redis.call('ZCARD', key('out', need.name)) >= room_in(need, call) then return false end
  end
  return true
end

local function publish(call)
  count_message(call)
  post_chore(call)
end

local function join_group(call)
  local group = group_of(call)
  call.state = 'waiting'
  redis.call('ZADD', key('group', group.name), call.rank, call.name)
  set_timer('C' .. call.name)
  if call.out then
    count_message(call)
  elseif group.route == 'published' and not group.needs[1] then
    publish(call)
  elseif group.route == 'taken' and not (group.needs[1] or call.copies) then
    set_timer('C' .. call.name, now + PUBLISH_AFTER_MS)
  end
  if first_of(key('group', group.name)) == call.name then
    place_group(group)
  elseif group.ready_at and group.route == 'published' then
    set_timer('G' .. group.name, now)
  end
end

local function delay(call, why, ms, awaits)
  call.state, call.why, call.awaits, call.due_at = 'delayed', why, awaits, not awaits and now + ms or nil
  if awaits then redis.call('ZADD', key('awaiting', awaits), call.order, call.name) end
  if not awaits or first_of(key('awaiting', awaits)) == call.name then set_timer('C' .. call.name, now + ms) end
end

-- Return the rank, or the place in a lane, of a call that comes now. A `head_start` makes it that much earlier.
local function number_for(call)
  return digits(next_number() - (call.head_start or 0))
end

-- Return the ms that are left of the back-off of the call's lane, or nothing.
local function back_off_left(call)
  local ends_at = call.has_slot and open_lane(call.lane).backs_off_until
  return ends_at and ends_at > now and ends_at - now or nil
end

-- Let a call that has its lane's slot, or needs none, wait to start. A new rank dates from now, so lanes take turns.
local function give_turn(call)
  if back_off_left(call) then return delay(call, 'back_off', back_off_left(call)) end
  call.rank, call.why = call.rank or number_for(call), nil
  if group_of(call).route ~= 'serial' then return join_group(call) end
  call.state = 'published'
  if call.has_no_message then set_timer('C' .. call.name, now + args.lease) else publish(call) end
end

local function take_slot(lane, call)
  lane.used, call.has_slot = lane.used + 1, true
  redis.call('ZADD', key('slots', lane.name), next_number(), call.name)
end

-- Make a call wait for a slot of its lane. One whose failure has paused the lane goes two years ahead, before any head start.
local function park(lane, call)
  call.state, call.rank, call.why, lane.parked = 'parked', nil, nil, lane.parked + 1
  redis.call('ZADD', key('parked', lane.name), digits((call.place or call.order) - (call.error and 6.4e13 or 0)), call.name)
end

-- The lanes that may have a free slot. Each is filled as the script closes, or before the script picks a call.
local lanes_to_fill = {}

local function leave_slot(call)
  if not call.has_slot then return end
  local lane = open_lane(call.lane)
  lane.used, call.has_slot = lane.used - redis.call('ZREM', key('slots', lane.name), call.name), nil
  lanes_to_fill[lane.name] = true
end

-- Take a call out of the calls that await one thing. Only the first of them has a timer, in case nobody says when that
-- thing has ended.
local function stop_awaiting(call)
  local awaiting = key('awaiting', call.awaits)
  local was_first = first_of(awaiting) == call.name
  redis.call('ZREM', awaiting, call.name)
  call.leader = redis.call('HGET', base .. 'leaders', call.awaits) or call.leader
  local next_id = first_of(awaiting)
  if not next_id then redis.call('HDEL', base .. 'leaders', call.awaits) end
  if next_id and was_first then set_timer('C' .. next_id, now + args.lease / 3) end
  call.awaited, call.awaits = call.awaits, nil
end

-- Take a call out of whatever it waits in. It keeps its slot and its rank.
local function stop_waiting(call)
  local group = group_of(call)
  set_timer('C' .. call.name)
  uncount_message(call)
  if call.state == 'delayed' then call.due_at = nil end
  if call.state == 'waiting' then
    local was_first = first_of(key('group', group.name)) == call.name
    redis.call('ZREM', key('group', group.name), call.name)
    call.state = 'delayed'
    if was_first then
      group.moves = nil
      place_group(group)
    end
  elseif call.state == 'parked' then
    local lane = open_lane(call.lane)
    lane.parked = lane.parked - redis.call('ZREM', key('parked', lane.name), call.name)
  elseif call.awaits then
    stop_awaiting(call)
  elseif call.why == 'burst' then
    open_lane(call.burst).bursts[call.task] = nil
  end
end

-- Count a group in or out, at its queue and at each of its rates.
local function count_group(group, amount)
  redis.call(amount > 0 and 'SADD' or 'SREM', key('groups', group.queue), group.name)
  for _, need in ipairs(group.needs) do
    if need.interval then add_to_count(open_limit(need.name), 'groups', amount) end
  end
end

local function remove(call)
  local group = group_of(call)
  close_batch(call)
  if call.state == 'ending' then
    withdraw_chore(call)
    local lane = call.purged_from and open_lane(call.purged_from)
    if lane then lane.endings = lane.endings - redis.call('ZREM', key('purged', lane.name), call.name) end
  end
  leave_slot(call)
  if call.expires_at then set_timer('E' .. call.name) end
  delete('calls', call.name)
  redis.call('HDEL', base .. 'messages', call.name)
  if redis.call('HGET', base .. 'ids', call.task_id) == call.name then
    if call.earlier and open('calls', call.earlier) then
      redis.call('HSET', base .. 'ids', call.task_id, call.earlier)
    else
      redis.call('HDEL', base .. 'ids', call.task_id)
    end
  end
  -- A caller that got no reply adds its call again at once, and must not find that the call has come and gone.
  if (call.token or call.state == 'ending') and micros < call.order + args.lease * 1000 then
    redis.call('SET', key('ended', call.name), 1, 'PX', args.lease)
  end
  group.calls = group.calls - 1
  if group.calls == 0 then
    count_group(group, -1)
    delete('groups', group.name)
  end
  if redis.call('HINCRBY', base .. 'queues', group.queue, -1) <= 0 then
    redis.call('HDEL', base .. 'queues', group.queue)
    redis.call('HDEL', base .. 'nudged', group.queue)
  end
end

-- Remove a call that has not started, and record no ending for it.
local function withdraw(call)
  stop_waiting(call)
  remove(call)
end

-- End a call that will not run. It keeps its slot if its worker `died`, as it may have to run again before the others.
local function end_unrun(call, why)
  stop_waiting(call)
  close_batch(call)
  if why ~= 'died' then leave_slot(call) end
  if call.expires_at then set_timer('E' .. call.name) end
  if why == 'purged' and (call.lane or call.burst) then
    local lane = open_lane(call.why == 'burst' and call.burst or call.lane or call.burst)
    call.purged_from, lane.endings = lane.name, lane.endings + redis.call('ZADD', key('purged', lane.name), call.order, call.name)
  end
  call.state, call.why = 'ending', why
  if args.records_endings then hand_chore(call) else post_chore(call) end
end

-- Make some of the calls due that wait for a back-off which an operator has ended. `waking` is the cursor in the slots.
local function wake_from_back_off(lane)
  local cursor, slots = unpack(redis.call('ZSCAN', key('slots', lane.name), lane.waking, 'COUNT', AT_ONCE))
  for i = 1, #slots, 2 do
    local call = open('calls', slots[i])
    if not call then  -- its record has been set aside
      lane.used = lane.used - redis.call('ZREM', key('slots', lane.name), slots[i])
    elseif call.why == 'back_off' then
      delay(call, 'back_off', 0)
    end
  end
  lane.waking = cursor ~= '0' and cursor or nil
end

-- Give the free slots to parked calls, after ending those that are `outdated`. Return whether more is left to do.
local function fill(lane)
  if lane.waking then wake_from_back_off(lane) end
  for _ = 1, lane.waking and 0 or AT_ONCE do
    if lane.parked == 0 or not (lane.outdated or (lane.used < limit_of(lane) and not lane.paused)) then
      lane.outdated = nil
      return false
    end
    local id, place = first_of(key('parked', lane.name))
    local call = id and open('calls', id)
    if not call then
      lane.parked = id and lane.parked - redis.call('ZREM', key('parked', lane.name), id) or 0
    elseif not lane.outdated then
      stop_waiting(call)
      take_slot(lane, call)
      if call.error then forget_failed(call.task_id, call.name) end  -- it runs again, so no replay may run it too
      call.error = nil
      if (call.due_at or 0) > now then delay(call, 'retry', call.due_at - now) else give_turn(call) end
    elseif place < tonumber(lane.outdated) then
      end_unrun(call, 'replaced')
    else
      lane.outdated = nil
    end
  end
  set_timer('F' .. lane.name, now)
  return true
end

local function fill_lanes()
  local is_unfinished = false
  for name in pairs(lanes_to_fill) do
    lanes_to_fill[name] = nil
    is_unfinished = fill(open_lane(name)) or is_unfinished
  end
  return is_unfinished
end

-- Give its turn to a call that has its slot and is due again. A paused lane parks it instead, at the front.
local function resume(call)
  local lane = call.has_slot and open_lane(call.lane)
  if not (lane and lane.paused) then return give_turn(call) end
  leave_slot(call)
  park(lane, call)
end

-- Wake the first call that awaits this, or with `all` every one.
local function wake_awaiting(awaits, all)
  for _ = 1, all and AT_ONCE or 1 do
    local id = first_of(key('awaiting', awaits))
    if not id then return end
    local call = open('calls', id)
    if call then
      stop_waiting(call)
      resume(call)
    else
      redis.call('ZREM', key('awaiting', awaits), id)
    end
  end
  if all then set_timer('W' .. awaits, now) end
end
