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
    stop_waiting(call)
    remove(call)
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
  local call = running_call(token)
  if not (call and call.state == 'running') then return end
  local last_step = key('workers:last-step', call.worker)
  if string.find(redis.call('HGET', last_step, 'reply') or '', call.fence, 1, true) then
    redis.call('HSET', last_step, call.name, redis.call('HGET', base .. 'messages', call.name) or '')
  end
  stop_running(call, false, true)
  if pass_to_retry(call) then return end
  if call.has_no_message or call.is_settled then remove(call) else end_unrun(call, 'died') end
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
  for place, id in ipairs(redis.call('ZRANGE', key('group', name), 0, BATCH - 1)) do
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

-- The worker of a watched call has died: see failed.lua.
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
  local limit = open('limits', name)
  if limit and limit.need then look_again(limit.need) end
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
  for _, timer in ipairs(redis.call('ZRANGEBYSCORE', base .. 'timers', '-inf', digits(now), 'LIMIT', 0, BATCH)) do
    if new_timers[timer] == nil then
      set_timer(timer)
      or_set_aside('timers:' .. timer, on_timer[string.sub(timer, 1, 1)], string.sub(timer, 2))
      if string.find('FW', string.sub(timer, 1, 1), 1, true) then return end  -- that was a whole batch
    end
  end
end
