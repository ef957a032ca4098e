--library scheduler_lanes
-- How a new call enters its lane, and how it replaces older calls there.
--include scheduler_calls
-- Return whether a newer call has come before this one, and whether this call is of the newest call's workflow group.
-- The newest call is noted as "<when it was sent> <its workflow's group>". That note outlasts the lane by a lease, or
-- until the calls in `expected` have come, as one of those may be older.
local function is_late(name, sent, workflow)
  local newest = key('newest', name)
  local newest_sent, newest_workflow = string.match(redis.call('GET', newest) or '', '^(%d+) (.*)')
  local is_of_the_newest = workflow ~= '' and workflow == newest_workflow
  if tonumber(sent) < (tonumber(newest_sent) or 0) then return not is_of_the_newest, is_of_the_newest end
  redis.call('SET', newest, sent .. ' ' .. workflow, 'PX', digits(math.max(redis.call('PTTL', newest), args.lease)))
  return false, is_of_the_newest
end

local function stop_body(call)
  call.replaced = true
  redis.call('SADD', base .. 'stopping', call.token)
  redis.pcall('PUBLISH', key('wake', call.worker), '')
end

local function calls_in_slots(lane)
  local found = {}
  for _, id in ipairs(redis.call('ZREVRANGE', key('slots', lane.name), 0, AT_ONCE - 1)) do
    found[#found + 1] = open('calls', id)
    if not open('calls', id) then lane.used = lane.used - redis.call('ZREM', key('slots', lane.name), id) end
  end
  return found
end

-- Replace the lane's older calls, or return false if this call is itself outdated. The calls of its own workflow's
-- group are spared, and so is the call that sent it.
local function replace_older(lane, call)
  local rule, sent = call.replaces, call.sent or call.order
  local has_come_late, follows_its_group = is_late(lane.name, sent, rule.workflow)
  if has_come_late or (tonumber(sent) < tonumber(lane.newest or 0) and not follows_its_group and rule.workflow ~= lane.workflow) then
    return false
  end
  local last = lane.has_head_starts and redis.call('ZRANGE', key('parked', lane.name), -1, -1, 'WITHSCORES')[2]
  if last then call.place = digits(math.max(tonumber(call.place or call.order), last + 1)) end
  if not (follows_its_group or rule.workflow == lane.workflow) then lane.outdated = call.place or call.order end
  lane.newest, lane.workflow = digits(math.max(tonumber(sent), tonumber(lane.newest or 0))), rule.workflow ~= '' and rule.workflow or nil
  for _, other in ipairs(rule.mode == 'running' and calls_in_slots(lane) or {}) do
    local is_spared = other.task_id == rule.parent or (rule.workflow ~= '' and rule.workflow == (other.replaces or {}).workflow)
    if is_spared then
      -- It keeps its slot.
    elseif other.state == 'running' then
      stop_body(other)
    elseif other.state == 'ending' then
      other.replaced = true
    else
      end_unrun(other, 'replaced')
    end
  end
  return true
end

-- Let workers take from Redis the calls that were left to their messages, as another call now waits behind them.
local function stop_waiting_for_messages(calls)
  for _, call in ipairs(calls) do
    if call.state == 'published' and group_of(call).route ~= 'serial' then join_group(call) end
  end
end

local function park_again(lane, call)
  stop_waiting(call)
  leave_slot(call)
  park(lane, call)
end

local function place_of(call)
  return tonumber(call.place or call.order)
end

-- Return the calls in the lane's slots that wait to start. The one with the latest place comes first.
local function waiting_in_slots(lane)
  local found = {}
  for _, call in ipairs(calls_in_slots(lane)) do
    if call.state == 'published' or call.state == 'waiting' or call.why == 'back_off' then found[#found + 1] = call end
  end
  table.sort(found, function(one, other) return place_of(one) > place_of(other) end)
  return found
end

-- A call with an earlier `place` takes the slot of a younger call that has never started.
local function take_slot_back(lane, call)
  for _, other in ipairs(waiting_in_slots(lane)) do
    if not (other.token or other.after_attempt) and place_of(other) > place_of(call) then return park_again(lane, other) end
  end
end

local function is_over_its_limit(lane)
  return lane.used > limit_of(lane)
end

-- Take back the slots of the youngest calls that wait to start, as the lane's limit has been lowered. It handles
-- only so many at once, and returns whether it took any.
local function fit_to_limit(lane)
  local used = lane.used
  for _, call in ipairs(is_over_its_limit(lane) and waiting_in_slots(lane) or {}) do
    if is_over_its_limit(lane) then park_again(lane, call) end
  end
  return lane.used < used
end

-- Return whether the call's lane lets it start. The lane may have begun to back off, or have had its limit lowered,
-- since the call got its slot. Unless `may_stay_ready`, a call that is refused waits for the lane again.
local function lane_lets_start(call, may_stay_ready)
  if back_off_left(call) then
    stop_waiting(call)
    give_turn(call)
    return false
  end
  local lane = call.has_slot and open_lane(call.lane)
  if not (lane and is_over_its_limit(lane)) then return true end
  local has_taken_some = fit_to_limit(lane)
  if call.has_slot and is_over_its_limit(lane) and not (has_taken_some and may_stay_ready) then park_again(lane, call) end
  return call.has_slot and not is_over_its_limit(lane)
end

-- Put a call in its lane. Return whether it now has a slot, or needs none. Otherwise it is parked or ending.
local function enter_lane(call)
  if not call.lane then return true end
  local lane = open_lane(call.lane)
  lane.limit, call.lane_limit = call.lane_limit or lane.limit, nil
  if call.head_start then lane.has_head_starts, call.place = true, call.place or digits(call.order - call.head_start) end
  -- The lane is ending every parked call whose place is before `outdated`. This call is newer, so it must not go there.
  if lane.outdated and not call.returns and place_of(call) < tonumber(lane.outdated) then call.place = lane.outdated end
  if call.replaces and not replace_older(lane, call) then
    end_unrun(call, 'replaced')
    return false
  end
  if lane.used < limit_of(lane) and lane.parked == 0 and not lane.paused then
    lane.outdated = nil
    take_slot(lane, call)
    return true
  end
  local may_be_earlier = call.returns or (lane.has_head_starts and not call.replaces)
  if may_be_earlier then take_slot_back(lane, call) end
  if lane.parked == 0 then stop_waiting_for_messages(calls_in_slots(lane)) end
  call.returns = nil
  park(lane, call)
  lanes_to_fill[lane.name] = true
  return false
end

-- A burst or a batch is due. From here on it is one call like any other, which came just now.
local function stop_gathering(call)
  stop_waiting(call)
  call.why, call.place = nil, number_for(call)
  if enter_lane(call) then give_turn(call) end
end


--script scheduler/give_in
-- Ask whether a newer call has replaced the one that runs under `token`. With `stops`, its body stops for that reason.
-- Returns 1 if it has, else 0.
--include scheduler_calls
local token, stops = args.token, args.stops

local call = call_started_as(token)
if not (call and call.replaced) then return 0 end
even_if_full(base .. 'timers')
call.gave_in = stops or call.gave_in
save_records()
return 1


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
