-- Pause a lane or resume it, if `paused` is given. Then go on with its work: see `fill`.
-- Returns as `close` does. The `status` is 'changed' or 'same', and `unfinished` says that more is left to do.
--include scheduler_lanes
--include scheduler_close
local name, paused = args.lane, args.paused

even_if_full(base .. 'timers')
local lane = open_lane(name)
local has_changed = paused ~= nil and paused ~= (lane.paused or false)
if has_changed then lane.paused = paused or nil end
if paused == false then
  calls_in_slots(lane)  -- which frees the slot of a record that has been set aside
  for _, id in pairs(lane.bursts) do
    if not redis.call('ZSCORE', base .. 'timers', 'C' .. id) then set_timer('C' .. id, now) end
  end
end
lanes_to_fill[name] = true
local is_unfinished = finish_pending_work()
return close({status = has_changed and 'changed' or 'same', unfinished = is_unfinished})
