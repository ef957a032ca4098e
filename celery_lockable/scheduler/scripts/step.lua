--script scheduler/step
-- One step of a worker. It reports the starts that have ended, runs the due timers, and starts the next calls: those
-- that its messages name, and up to `slots` more from its `queues`. `Step` in __init__.py describes the arguments.
-- A step that is sent again gets its first reply, and one that has been overtaken does nothing.
-- Returns as `close` does, with an answer for each of `reports` and of `messages`.
--include scheduler_timers
--include scheduler_close
local last_step = key('workers:last-step', args.worker)

local reply = {reports = {}, messages = {}}

-- Return a step's first reply again, without the chores of the calls that have gone since. Chores are last in a reply.
local function repeat_reply(text)
  local first, entries, messages = cjson.decode(text), {}, {}
  for _, entry in ipairs(first.handed) do
    if entry.kind == 'start' or redis.call('HEXISTS', base .. 'calls', entry.id) == 1 then
      entries[#entries + 1] = entry
      messages[#entries] = redis.call('HGET', base .. 'messages', entry.id) or redis.call('HGET', last_step, entry.id) or ''
    end
  end
  first.handed = entries
  return {cjson.encode(first), unpack(messages)}
end

-- Return the ready group that comes first in any of the worker's queues, and its band.
local function first_ready()
  local best, best_queue, best_score = nil, nil, math.huge
  for _, queue in ipairs(args.queues) do
    local name, score = first_of(key('ready', queue))
    if name and score < best_score then best, best_queue, best_score = name, queue, score end
  end
  return best, best and math.floor(best_score / 5e14), best_queue
end

-- Start ready calls for the worker's free `slots`. Return how many were started.
local function start_ready_calls()
  local started, slots = 0, math.min(args.slots, 5 * AT_ONCE)  -- a pool of greenlets may have thousands
  for _ = 1, slots > 0 and slots + AT_ONCE or 0 do
    fill_lanes()
    look_at_changed_limits()
    local name, band, queue = first_ready()
    if not name or band > args.least_urgent then break end
    local group = open('groups', name)
    local call = group and first_call(group)
    if not call then
      redis.call('ZREM', key('ready', queue), name)
      if group then place_group(group) end
    elseif find_obstacle(group, call) then
      place_group(group)
    elseif not lane_lets_start(call, true) then
      break  -- that may have been as much work as one script should do
    else
      start(call)
      started = started + 1
      if started == slots then break end
    end
  end
  return started
end

local function take_chores(kind, names, most)
  for _, name in ipairs(names) do
    local ids = most > 0 and redis.call('ZPOPMIN', key(kind, name), most) or {}
    for i = 1, #ids, 2 do
      local call = open('calls', ids[i])
      if call then
        call.job, most = nil, most - 1
        hand_chore(call)
      end
    end
    reply.has_chores = reply.has_chores or (#ids > 0 and most == 0)
  end
end

-- Hand the worker any chores. A woken worker cannot tell a chore from a ready call, so each step looks, though most find
-- none.
local function take_any_chores()
  local names, keys = args.serves or {}, {}
  for _, list in ipairs(args.serves and {} or {args.queues, args.serial_queues, args.brokers}) do
    for _, name in ipairs(list) do names[#names + 1] = name end
  end
  for _, name in ipairs(names) do keys[#keys + 1] = key('to-record', name) end
  for _, broker in ipairs(args.brokers) do keys[#keys + 1] = key('to-publish', broker) end
  if not keys[1] or redis.call('EXISTS', unpack(keys)) == 0 then return end
  take_chores('to-record', names, args.may_record)
  take_chores('to-publish', args.brokers, args.may_publish)
end

-- Say that this worker serves its queues. Return those of them that have calls.
local function check_in()
  local in_use = {}
  for _, name in ipairs(args.serves) do
    local workers = key('workers', name)
    for _, dead in ipairs(redis.call('ZRANGEBYSCORE', workers, '-inf', digits(now), 'LIMIT', 0, AT_ONCE)) do
      redis.call('ZREM', workers, dead)
      redis.call('ZREM', key('workers:idle', name), dead)
    end
    redis.call('ZADD', workers, digits(now + args.lease), args.worker)
    redis.call('ZADD', key('workers:idle', name), 'NX', args.free > 0 and 0 or 1, args.worker)
    redis.call('PEXPIRE', workers, args.lease)
    redis.call('PEXPIRE', key('workers:idle', name), args.lease)
    if redis.call('HEXISTS', base .. 'queues', name) == 1 then
      in_use[#in_use + 1] = name
      redis.call('HDEL', base .. 'nudged', name)
    end
  end
  return in_use
end

-- List the worker as idle in each queue with nothing ready, so that it is woken. If it leaves work behind, wake a free
-- worker.
local function note_idleness(free)
  for _, queue in ipairs(args.serial_queues) do
    local idle = key('workers:idle', queue)
    if redis.call('ZADD', idle, 'NX', 1, args.worker) == 1 then redis.call('PEXPIRE', idle, args.lease) end
  end
  for _, queue in ipairs(args.queues) do
    local idle = key('workers:idle', queue)
    if redis.call('EXISTS', key('ready', queue)) == 1 then
      redis.call('ZREM', idle, args.worker)
      if not queues_to_wake[queue] then wake_a_worker(queue, true) end
    elseif redis.call('ZADD', idle, free > 0 and 0 or 1, args.worker) == 1 then
      redis.call('PEXPIRE', idle, args.lease)
    end
  end
end

even_if_full(base .. 'timers')
if args.number then
  local last = redis.call('HMGET', last_step, 'number', 'reply')
  if tonumber(last[1]) == args.number and last[2] then return repeat_reply(last[2]) end
  if (tonumber(last[1]) or 0) > args.number then return {cjson.encode({handed = {}, now = now})} end
end
for index, report in ipairs(args.reports) do
  reply.reports[index] = or_set_aside('reports:' .. report.token, end_start, report) or 'ok'
end
run_due_timers()
fill_lanes()
look_at_changed_limits()
local free = args.free
for index, message in ipairs(args.messages) do
  local answer = or_set_aside('messages:' .. message.id, start_by_message, message.id, message.ticket) or 'later'
  if type(answer) == 'table' then answer, free = #handed, free - 1 end
  reply.messages[index] = answer
end
free = free - start_ready_calls()
if args.serves then
  if args.adopts then redis.call('SADD', key('workers:brokers', args.broker), unpack(args.adopts)) end
  reply.in_use, reply.brokers = check_in(), redis.call('SMEMBERS', key('workers:brokers', args.broker))
  reply.stopping = redis.call('SMEMBERS', base .. 'stopping')
end
take_any_chores()
finish_pending_work()
note_idleness(free)
reply.ready_band = select(2, first_ready())
for _, queue in ipairs(handed[1] and args.queues or {}) do
  if ready_in[queue] and ready_in[queue] < (reply.ready_in or GRACE_MS) then reply.ready_in = math.ceil(ready_in[queue]) end
end

local texts = write_back(reply, not (args.blocks and free < args.free))
if args.number then
  redis.call('DEL', last_step)
  redis.call('HSET', last_step, 'number', args.number, 'reply', texts[1])
  redis.call('PEXPIRE', last_step, (handed[1] or args.reports[1]) and math.max(args.period, args.lease) or args.lease)
end
return texts


--library scheduler_timers
-- One sorted set holds every timer, and any worker's step may run the due ones. A name's first letter is its kind.
--include scheduler_runs
--include scheduler_debounce
local on_timer = {}

-- A call's wait is over. What that means depends on its state.
function on_timer.C(id)
  local call = open('calls', id)
  if not call then return end
  if call.has_no_message then  -- the owner of its serial queue has stopped asking
    withdraw(call)
  elseif call.state == 'published' then
    join_group(call)
  elseif call.state == 'waiting' then
    publish(call)
  elseif call.why == 'burst' then
    on_burst_due(call)
  elseif call.why == 'batch' then
    stop_gathering(call)
  elseif call.state == 'delayed' and not (call.awaits and first_of(key('awaiting', call.awaits)) ~= id) then
    stop_waiting(call)
    resume(call)
  end
end

-- A call expires.
function on_timer.E(id)
  local call = open('calls', id)
  if call and call.after then return set_timer('E' .. id, now + GRACE_MS / 2) end
  if call and call.state ~= 'running' and call.state ~= 'ending' then end_unrun(call, 'expired') end
end

-- A running call's lease has lapsed. Its worker may yet ask for a reply that it never got, and then needs the message.
function on_timer.R(token)
  local call = call_started_as(token)
  if not (call and call.state == 'running') then return end
  local last_step = key('workers:last-step', call.worker)
  if string.find(redis.call('HGET', last_step, 'reply') or '', call.fence, 1, true) then
    redis.call('HSET', last_step, call.name, redis.call('HGET', base .. 'messages', call.name) or '')
  end
  stop_running(call, false, true)
  if pass_to_retry(call) then return end
  if call.has_no_message or call.is_settled then return remove(call) end
  end_unrun(call, 'died')
  -- A late timer shows that no worker could reach Redis. This call's worker may be about to report, so wait for that.
  if now > redis.call('ZSCORE', base .. 'timers', 'R' .. token) + LATE_MS then
    withdraw_chore(call)
    set_timer('J' .. call.name, now + GRACE_MS)
  end
end

-- Nobody has reported a call's chore as done.
function on_timer.J(id)
  local call = open('calls', id)
  if call and (call.state == 'ending' or call.out) then post_chore(call) end
end

-- A group with run limits is ready, and no worker takes it. Publish as many of its calls as could start.
-- If only a message can start its first call, that call always gets one, as the others may be in a queue with no
-- worker. A serial queue's call lacks a message only if its caller did not know that the queue is serial.
function on_timer.G(name)
  local group = open('groups', name)
  if not (group and group.ready_at) then return end
  for place, id in ipairs(redis.call('ZRANGE', key('group', name), 0, AT_ONCE - 1)) do
    local call = open('calls', id)
    if call and group.route == 'serial' then
      if not (call.out or call.has_no_message) then publish(call) end
    elseif call and not (call.out or (call.copies and group.route == 'taken')) then
      local could_start = has_room_for_a_message(group, call) and not find_obstacle(group, call)
      if not (could_start or (place == 1 and group.route == 'published')) then
        return group.route == 'published' and set_timer('G' .. name, now + GRACE_MS)
      end
      publish(call)
    end
  end
end

-- The worker of a watched call has died: see failed_calls.lua.
function on_timer.K(name)
  local kept, message = stop_watching(name)
  if kept then keep_failed(kept, message) end
end

-- A lane's back-off is over. If the lane has no calls, reading it is enough to have it deleted as the script closes.
function on_timer.B(lane)
  open('lanes', lane)
end

-- A limit is due to be looked at again.
function on_timer.L(name)
  look_again_at(name)
end

-- The timers F and W go on with work that was too much for one script.
function on_timer.F(lane)
  lanes_to_fill[lane] = true
end

function on_timer.W(awaits)
  wake_awaiting(awaits, true)
end

-- Run `work`, and return its result. If it fails, set the error aside under `name`: Lua cannot undo the work, and it
-- would fail every later step too.
local function or_set_aside(name, work, ...)
  local has_worked, result = pcall(work, ...)
  if has_worked then return result end
  redis.call('HSET', base .. 'set-aside', name, cjson.encode(result))
end

local function run_due_timers()
  save_timers()
  for _, timer in ipairs(redis.call('ZRANGEBYSCORE', base .. 'timers', '-inf', digits(now), 'LIMIT', 0, AT_ONCE)) do
    if new_timers[timer] == nil then
      set_timer(timer)
      or_set_aside('timers:' .. timer, on_timer[string.sub(timer, 1, 1)], string.sub(timer, 2))
      if string.find('FW', string.sub(timer, 1, 1), 1, true) then return end  -- that is enough work for one script
    end
  end
end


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
