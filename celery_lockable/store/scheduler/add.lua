--script scheduler/add
-- Add a call. __init__.py describes the arguments, and `message` is the call's own.
-- Returns as `close` does. The `status` is 'added', 'known' (a copy is here), 'gone' (a copy has come and gone),
-- 'full', 'late' (a newer call has replaced it), or for a burst 'later' or 'wrong'.
-- With `nudge`, the caller must put a message in the queue, which has no worker.
--include scheduler_runs
--include scheduler_close
local message = ARGV[2]

local call, spec, burst = args.call, args.group, args.burst
local id, copy_key = args.id, args.copy_key and key('added', args.copy_key)

local function reply(status, more)
  more = more or {}
  more.status, more.unfinished = status, finish_pending_work() or more.unfinished
  return close(more)
end

local function find_copy()
  local earlier = copy_key and redis.call('GET', copy_key)
  if open('calls', id) then return 'known' end
  if earlier == id or (earlier and not args.first_delivery) then return open('calls', earlier) and 'known' or 'gone' end
  return redis.call('EXISTS', key('ended', id)) == 1 and 'gone'
end

-- Return whether a Redis that never evicts has used over 90% of its memory. A broker or a result backend in the same
-- Redis needs the last tenth, or the waiting calls could never drain.
local function is_nearly_full()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' or not string.find(info, 'maxmemory_policy:noeviction', 1, true) then return false end
  local most = tonumber(string.match(info, '\nmaxmemory:(%d+)')) or 0
  local used = string.match(info, '\nused_memory:(%d+)') - (string.match(info, '\nmem_not_counted_for_evict:(%d+)') or 0)
  return most > 0 and used > most * 0.9
end

local function note_arrival()
  local info = redis.pcall('INFO', 'replication')  -- if INFO is denied, all lives share one name
  call.order = next_number()
  call.life = type(info) == 'string' and string.match(info, 'master_replid:(%w%w%w%w%w%w%w%w)') or '0'
  local first = arrivals_in(call.life)
  redis.call('HSET', base .. 'state', 'life:' .. call.life, digits(first or tonumber(call.order)) .. ' ' .. call.order)
end

local function store()
  local group = open('groups', spec.name) or create('groups', spec.name, spec)
  group.calls = (group.calls or 0) + 1
  if args.is_new then group.needs = spec.needs end
  for _, need in ipairs(args.is_new and group.needs or {}) do
    local rate = need.interval and open_shared(need)
    if rate and (rate.interval ~= need.interval or rate.burst ~= need.burst) then
      set_rate(rate, need.interval, need.burst)
      rate.has_changed = true
    end
  end
  note_arrival()
  if call.sent and tonumber(call.sent) > tonumber(call.order) then call.sent = call.order end
  call.group, call.state, call.earlier = group.name, 'delayed', redis.call('HGET', base .. 'ids', call.task_id) or nil
  create('calls', id, call)
  redis.call('HSET', base .. 'ids', call.task_id, id)
  redis.call('HINCRBY', base .. 'queues', group.queue, 1)
  if copy_key then redis.call('SET', copy_key, id, 'PX', args.copy_ms) end
  if args.expires_in then
    call.expires_at = now + args.expires_in
    set_timer('E' .. id, call.expires_at)
  end
  return group
end

local function can_start_now(group)
  return not find_obstacle(group, math.huge) and has_room_for_a_message(group)
    and not (group.needs[1] and redis.call('EXISTS', key('group', group.name)) == 1)
end

local function leave_to_its_message(group)
  call.state, call.rank = 'published', next_number()
  count_message(call)
  set_timer((group.route == 'taken' and 'C' or 'J') .. id, now + args.lease)
  hand(call, 'publish', '')
  call.copies = 1
end

local function wait_behind_published_calls(group)
  for _, need in ipairs(group.needs) do
    local calls = {}
    for _, other in ipairs(redis.call('ZRANGEBYSCORE', key('out', need.name), 1, 1, 'LIMIT', 0, BATCH)) do
      calls[#calls + 1] = open('calls', other)
    end
    stop_waiting_for_messages(calls)
  end
  give_turn(call)
end

-- Make the call its debounce key's burst, in place of the `earlier` call. The burst keeps its first call's time. A call
-- with an id of its own ends the one before it, or is itself too late.
local function join_burst(earlier)
  call.why, call.burst, call.opened_at = nil, burst.key, earlier and earlier.opened_at or now
  local sent = call.sent or call.order
  if is_late(burst.key .. ' of ' .. call.task, sent, '') or (earlier and tonumber(sent) < tonumber(earlier.sent or earlier.order)) then
    if earlier and earlier.task_id == call.task_id then remove(call) else end_unrun(call, 'replaced') end
    return 'known'
  end
  if earlier and earlier.task_id == call.task_id then
    stop_waiting(earlier)
    remove(earlier)
    call.earlier = earlier.earlier
  elseif earlier then
    end_unrun(earlier, 'replaced')
  end
  open_lane(burst.key).bursts[call.task] = id
  delay(call, 'burst', math.max(math.min(burst.period + 1, call.opened_at + burst.max_wait - now), 0))
  return earlier and 'later' or 'added'
end

-- Return true if the caller must nudge a queue that has no worker. An autoscaler starts a worker only for a queue that
-- has a message. And only a message tells the workers that this caller has another address for their broker.
local function needs_nudge(group, is_published)
  if not args.publishes or has_workers(group.served_by) then return end
  local nudged_at = tonumber(redis.call('HGET', base .. 'nudged', group.queue))
  if nudged_at and now < nudged_at + args.period then return end
  redis.call('HSET', base .. 'nudged', group.queue, digits(now))
  return not is_published or nil
end

if args.accepted then even_if_full(base .. 'timers') end
local copy = find_copy()
if copy then
  local known = open('calls', id)
  if known and known.state == 'published' and args.publishes then hand(known, 'publish', '') end
  return reply(copy)
end

local lane, attempt = call.lane and open_lane(call.lane), args.after and running_call(args.after)
local earlier = burst and open('calls', open_lane(burst.key).bursts[call.task] or '')
if burst and burst.expects and burst.expects ~= (earlier and earlier.task_id or '') then
  return reply('wrong', {burst_id = earlier and earlier.task_id or nil})
end
if attempt and (attempt.state ~= 'running' or attempt.retry or attempt.lane ~= call.lane) then attempt = nil end
local waiting = lane and lane.parked or spec.needs[1] and redis.call('ZCARD', key('group', spec.name)) or 0
if not (attempt or burst or call.replaces) and waiting >= args.most_parked then return reply('full') end

-- This is the first write, so a full Redis refuses the call before anything has changed.
if not call.has_no_message then redis.call('HSET', base .. 'messages', id, message) end
local must_wait = burst or args.why or (lane and (lane.used >= lane.limit or lane.paused)) or not can_start_now(spec)
if must_wait and not (args.accepted or earlier or call.replaces) and is_nearly_full() then
  redis.call('HDEL', base .. 'messages', id)
  return redis.error_reply('OOM no more calls can wait in Redis, as over 90% of maxmemory is in use')
end

local group, status = store(), 'added'
call.due_at = (attempt or args.delay) and now + (args.delay or 0) or nil
if attempt then
  attempt.retry, call.after, call.after_attempt, call.why = id, attempt.name, true, 'retry'
  call.lane_limit = nil
elseif burst then
  status = join_burst(earlier)
elseif args.why then
  delay(call, args.why, args.delay or 0, args.awaits)
elseif not enter_lane(call) then
  status = call.state == 'ending' and 'late' or status
elseif args.delay then
  delay(call, 'retry', args.delay)
elseif args.publishes and (group.route == 'serial' or can_start_now(group)) then
  leave_to_its_message(group)
else
  wait_behind_published_calls(group)
end
local is_unfinished = fill_lanes()
local due_in = call.why == 'burst' and new_timers['C' .. id] - now or nil
local state = call.state == 'waiting' and group.waits_for and 'blocked' or call.state
local nudge = needs_nudge(group, call.state == 'published')
return reply(status, {state = state, due_in = due_in, nudge = nudge, unfinished = is_unfinished})
