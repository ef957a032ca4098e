--library nearly_full
-- Return whether a Redis that never evicts has used over 90% of its memory. A broker or a result backend in the same
-- Redis needs the last tenth, or the waiting calls could never drain.
local function is_nearly_full()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' or not string.find(info, 'maxmemory_policy:noeviction', 1, true) then return false end
  local most = tonumber(string.match(info, '\nmaxmemory:(%d+)')) or 0
  local used = string.match(info, '\nused_memory:(%d+)') - (string.match(info, '\nmem_not_counted_for_evict:(%d+)') or 0)
  return most > 0 and used > most * 0.9
end


--library scheduler_add
-- How a call is added. `Addition` in scheduler/__init__.py describes the arguments.
--include scheduler_close
--include scheduler_debounce
--include scheduler_batches
--include nearly_full
local copy_key = args.copy_key and key('added', args.copy_key)

-- Note what has become of the call, for any copy of it: it is the call `id`, or "batch <task id>" has its items.
local function note_for_copies(id)
  if copy_key then redis.call('SET', copy_key, id, 'PX', args.copy_ms) end
end

-- Return 'known' if a copy of the call is here, or 'gone' if one has come and gone. Return 'batched' and a batch's task
-- id if a copy has added its items to that batch.
local function find_copy(id)
  local earlier = copy_key and redis.call('GET', copy_key)
  local batch_id = string.match(earlier or '', '^batch (.*)')
  if batch_id then return 'batched', batch_id end
  if open('calls', id) then return 'known' end
  if earlier == id or (earlier and not args.first_delivery) then return open('calls', earlier) and 'known' or 'gone' end
  return redis.call('EXISTS', key('ended', id)) == 1 and 'gone'
end

local function note_arrival(call)
  local info = redis.pcall('INFO', 'replication')  -- if INFO is denied, all lives share one name
  call.order = next_number()
  call.life = type(info) == 'string' and string.match(info, 'master_replid:(%w%w%w%w%w%w%w%w)') or '0'
  local first = arrivals_in(call.life)
  redis.call('HSET', base .. 'state', 'life:' .. call.life, digits(first or tonumber(call.order)) .. ' ' .. call.order)
end

-- Take the value that a new call gives a limit. A rate's applies to the backlog too.
local function take_value(need)
  local it = open_shared(need)
  if not need.interval then
    return note_codes_value(keys_of_limit(need.name) .. 'override', it.override, tonumber(need.permits))
  end
  open_limit(need.name).value = {interval = need.interval, burst = need.burst}
  take_codes_value(it, need.interval, need.burst)
end

local function store_call(id, call, spec)
  local group = open('groups', spec.name)
  if not group then
    group = create('groups', spec.name, spec)
    count_group(group, 1)
  end
  group.calls = (group.calls or 0) + 1
  if args.is_new then group.needs = spec.needs end
  for _, need in ipairs(args.is_new and group.needs or {}) do take_value(need) end
  note_arrival(call)
  if call.sent and tonumber(call.sent) > tonumber(call.order) then call.sent = call.order end
  call.group, call.state, call.earlier = group.name, 'delayed', redis.call('HGET', base .. 'ids', call.task_id) or nil
  create('calls', id, call)
  redis.call('HSET', base .. 'ids', call.task_id, id)
  redis.call('HINCRBY', base .. 'queues', group.queue, 1)
  note_for_copies(id)
  if args.expires_in then set_expiry_of(call, now + args.expires_in) end
  return group
end

local function can_start_now(group, call)
  return not find_obstacle(group, call) and has_room_for_a_message(group, call) and not back_off_left(call)
    and not (group.needs[1] and redis.call('EXISTS', key('group', group.name)) == 1)
end

local function leave_to_its_message(group, call)
  call.state, call.rank = 'published', number_for(call)
  count_message(call)
  set_timer((group.route == 'taken' and 'C' or 'J') .. call.name, now + args.lease)
  hand(call, 'publish', '')
  call.copies = 1
end

-- Return whether a call that has its slot goes through the broker. One with a head start must not wait in its order.
local function goes_through_the_broker(group, call)
  if group.route == 'serial' then return not back_off_left(call) end
  return can_start_now(group, call) and (group.route ~= 'taken' or (call.head_start or 0) <= 0)
end

local function wait_behind_published_calls(group, call)
  for _, need in ipairs(group.needs) do
    local calls = {}
    for _, other in ipairs(redis.call('ZRANGEBYSCORE', key('out', need.name), 1, 1, 'LIMIT', 0, AT_ONCE)) do
      calls[#calls + 1] = open('calls', other)
    end
    stop_waiting_for_messages(calls)
  end
  give_turn(call)
end

-- A caller has added its items to a batch, lost the reply, and published its call too. That call must not run, but its
-- caller waits on its task id. So it ends, and whoever records that gives it the batch's result.
local function follow_batch(id, call, batch_id, message)
  redis.call('HSET', base .. 'messages', id, message)
  store_call(id, call, args.group)
  call.leader = batch_id
  end_unrun(call, 'batched')
  return {status = 'known'}
end

-- Return true if the caller must nudge a queue that has no worker. An autoscaler starts a worker only for a queue that
-- has a message. And only a message tells the workers that this caller has another address for their broker.
local function needs_nudge(group, is_published)
  if not (args.publishes or args.nudges) or has_workers(group.served_by) then return end
  local nudged_at = tonumber(redis.call('HGET', base .. 'nudged', group.queue))
  if nudged_at and now < nudged_at + args.period then return end
  redis.call('HSET', base .. 'nudged', group.queue, digits(now))
  return not is_published or nil
end

-- Return whether so many calls wait in the call's lane, or in its group, that it is refused.
local function is_too_long(lane, spec, lane_is_busy)
  if lane then return lane.parked >= args.most_parked and (lane.parked > 0 or lane_is_busy) end
  return spec.needs[1] and redis.call('ZCARD', key('group', spec.name)) >= args.most_parked
end

-- Return the reply for a call that Redis has seen before, or nothing if the call is new.
local function answer_for_copy(id, call, message)
  local copy, batch_id = find_copy(id)
  if not copy then return end
  local known = open('calls', id)
  -- A slow copy of an earlier try may have begun a batch, under another task id than this try has.
  if args.batch then return {status = 'known', burst_id = batch_id or (known or call).task_id} end
  if batch_id then return follow_batch(id, call, batch_id, message) end
  if known and known.state == 'published' and args.publishes then hand(known, 'publish', '') end
  return {status = copy}
end

-- Return the running attempt whose slot the call takes over, if the call is its first retry in the same lane.
local function attempt_before(call)
  local attempt = args.after and call_started_as(args.after)
  return attempt and attempt.state == 'running' and not attempt.retry and attempt.lane == call.lane and attempt or nil
end

-- Give a call that has just been stored its first state, and return the fields of the reply. `gathering` is any burst
-- or batch that is open under its key.
local function begin_waiting(group, call, attempt, gathering)
  if attempt then
    attempt.retry, call.after, call.after_attempt, call.why = call.name, attempt.name, true, 'retry'
  elseif args.burst then
    local status = join_burst(call, args.burst, gathering)
    return {status = status, burst_id = call.task_id, due_in = call.why == 'burst' and call.due_at - now or nil}
  elseif args.batch then
    return begin_batch(call, args.batch, gathering)
  elseif args.why then
    delay(call, args.why, args.delay or 0, args.awaits)
  elseif not enter_lane(call) then
    if call.state == 'ending' then return {status = 'late'} end
  elseif args.delay then
    delay(call, 'retry', args.delay)
  elseif args.publishes and goes_through_the_broker(group, call) then
    leave_to_its_message(group, call)
  else
    wait_behind_published_calls(group, call)
  end
  return {status = 'added'}
end

-- Add the call, and return the fields of the reply, or nothing if Redis has no room for it.
local function add_call(message)
  local id, call, spec, burst, batch = args.id, args.call, args.group, args.burst, args.batch
  if args.accepted then even_if_full(base .. 'timers') end
  local answer = answer_for_copy(id, call, message)
  if answer then return answer end

  local gathering = burst and find_burst(burst.key, call.task) or batch and find_batch(batch.key)
  local joins = (burst or batch and gathering and fits_in(gathering, batch)) and gathering or nil
  if args.expects and args.expects ~= (joins and joins.task_id or '') then
    return {status = 'wrong', burst_id = joins and joins.task_id}
  end
  if batch and joins then
    if is_nearly_full() then return nil end
    note_for_copies('batch ' .. joins.task_id)
    return join_batch(joins, batch, message)
  end

  local lane, attempt = call.lane and open_lane(call.lane), attempt_before(call)
  local lane_is_busy = lane and (lane.used >= limit_of(lane) or lane.paused)
  if not (attempt or burst or call.replaces) and is_too_long(lane, spec, lane_is_busy) then return {status = 'full'} end

  -- This is the first write, so a full Redis refuses the call before anything has changed.
  if not call.has_no_message then redis.call('HSET', base .. 'messages', id, message) end
  local must_wait = burst or batch or args.why or lane_is_busy or not can_start_now(spec, call)
  if must_wait and not (args.accepted or joins or call.replaces) and is_nearly_full() then
    redis.call('HDEL', base .. 'messages', id)
    return nil
  end

  local group = store_call(id, call, spec)
  call.due_at = (attempt or args.delay) and now + (args.delay or 0) or nil
  if lane and lane.limit and not (args.is_new or args.changes_lane) then call.lane_limit = nil end
  answer = begin_waiting(group, call, attempt, gathering)
  answer.unfinished = fill_lanes()
  answer.state = call.state == 'waiting' and group.waits_for and 'blocked' or call.state
  answer.nudge = needs_nudge(group, call.state == 'published' and call.copies)
  return answer
end


--script scheduler/add
-- Add a call, whose own `message` this is.
-- Returns as `close` does. The `status` is 'added', 'known' (a copy is here), 'gone' (a copy has come and gone),
-- 'full', 'late' (a newer call has replaced it), or for a burst or a batch 'later' or 'wrong'. `burst_id` is the task
-- id of either. With `nudge`, the caller must put a message in the queue, which has no worker.
--include scheduler_add
local message = ARGV[2]

local answer = add_call(message)
if not answer then return redis.error_reply('OOM no more calls can wait in Redis, as over 90% of maxmemory is in use') end
return close(answer)
