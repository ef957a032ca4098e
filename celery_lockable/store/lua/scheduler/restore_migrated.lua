-- Give a call that has just been added the state that it had in format 1: an `ending`, a delay of `ms` in its lane's
-- slot, or a burst that was `opened_at` some earlier time.
-- Returns as `close` does.
--include scheduler_lanes
--include scheduler_close
local id, ending, ms, opened_at = args.id, args.ending, args.ms, args.opened_at

-- Return whether the call has a slot, or needs none. One whose worker died gets it in any case, as it may run again.
local function take_its_slot(call)
  if not call.lane then return true end
  local lane = open_lane(call.lane)
  lane.limit, call.lane_limit = call.lane_limit or lane.limit, nil
  if lane.used >= lane.limit then take_slot_back(lane, call) end
  if lane.used >= lane.limit and not ending then return false end
  take_slot(lane, call)
  return true
end

even_if_full(base .. 'timers')
local call = open('calls', id)
if call and call.why == 'burst' then
  call.opened_at = math.min(call.opened_at, opened_at or now)
elseif not (call and call.why == 'migration') then
  -- An earlier run has done it.
elseif ending then
  if ending == 'died' then take_its_slot(call) end
  end_unrun(call, ending)
elseif take_its_slot(call) then
  delay(call, 'retry', ms)
else
  stop_waiting(call)
  park(open_lane(call.lane), call)
end
finish_pending_work()
return close({})
