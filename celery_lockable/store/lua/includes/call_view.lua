-- A call as operators see it: its record, with what its group and its timer say. See CallView in store/scheduler_survey.py.
--include scheduler_records
local function view_of(call)
  local group = call and open('groups', call.group)
  if not group then return end
  local timer = call.state == 'running' and 'R' .. call.token or 'C' .. call.name
  local due = tonumber(redis.call('ZSCORE', base .. 'timers', timer))
  local state = call.state == 'waiting' and (group.ready_at and 'ready' or 'blocked') or call.state
  local lane = call.why == 'burst' and call.burst or call.lane
  return {id = call.name, task = call.task, task_id = call.task_id, state = state, why = call.why, lane = lane,
    since = (call.opened_at or call.order / 1000) / 1000, due_in = due and (due - now) / 1000, host = call.host,
    is_paused = lane and open_lane(lane).paused, is_replaced = call.replaced, has_message = call.out,
    queue = group.queue, route = group.route, has_workers = has_workers(group.served_by), needs = group.needs,
    waits_for = group.waits_for, awaits = call.awaits}
end

local function views_of(ids)
  local views = {}
  for _, id in ipairs(ids) do views[#views + 1] = view_of(open('calls', id)) end
  return views
end

-- Return the calls that have had a slot of the lane for longest.
local function views_in_slots(lane, most)
  local found, views = redis.call('ZRANGE', key('slots', lane), 0, most - 1, 'WITHSCORES'), {}
  for i = 1, #found, 2 do
    local view = view_of(open('calls', found[i]))
    if view then view.in_slot_for = (micros - found[i + 1]) / 1e6 end
    views[#views + 1] = view
  end
  return views
end
