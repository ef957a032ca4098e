--library scheduler_debounce
-- A burst is a delayed call whose `why` is 'burst'. Its `burst` is its debounce key. The lane of that name lists it in
-- `bursts`, under its task, so that a pause or a purge of the key finds it.
--include scheduler_lanes
local function find_burst(burst_key, task)
  return open('calls', open_lane(burst_key).bursts[task] or '')
end

-- Make the call its debounce key's burst, in place of the `earlier` call. The burst keeps its first call's time. A call
-- with an id of its own ends the one before it, or is itself too late.
local function join_burst(call, burst, earlier)
  call.why, call.burst, call.opened_at = nil, burst.key, earlier and earlier.opened_at or now
  local sent = call.sent or call.order
  if is_late(burst.key .. ' of ' .. call.task, sent, '') or (earlier and tonumber(sent) < tonumber(earlier.sent or earlier.order)) then
    if earlier and earlier.task_id == call.task_id then remove(call) else end_unrun(call, 'replaced') end
    return 'known'
  end
  if earlier and earlier.task_id == call.task_id then
    withdraw(earlier)
    call.earlier = earlier.earlier
  elseif earlier then
    end_unrun(earlier, 'replaced')
  end
  open_lane(burst.key).bursts[call.task] = call.name
  delay(call, 'burst', math.max(math.min(burst.period + 1, call.opened_at + burst.max_wait - now), 0))
  return earlier and 'later' or 'added'
end

-- A burst's quiet time is over. While its key is paused, it stays open until `resume_bursts`.
local function on_burst_due(call)
  if open_lane(call.burst).paused then call.due_at = nil else stop_gathering(call) end
end

local function resume_bursts(lane)
  for _, id in pairs(lane.bursts) do
    local call = open('calls', id)
    if call and not call.due_at then delay(call, 'burst', 0) end
  end
end


--script scheduler/burst_id
-- Returns the task id of the burst that `task` has open under `key`, or nil.
--include scheduler_debounce
local burst_key, task = args.key, args.task

local call = find_burst(burst_key, task)
return call and call.task_id or false
