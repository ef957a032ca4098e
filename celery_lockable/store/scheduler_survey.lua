--library call_view
-- A call as operators see it: its record, with what its group and its timer say. See CallView in scheduler_survey.py.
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


--library lane_length
-- How long a lane is. See Length in store/scheduler_survey.py.
--include scheduler_records
local function length_of(lane)
  local _, place = first_of(key('parked', lane.name))
  return {lane.name, lane.parked, place and math.max(micros - place, 0) / 1e6 or 0, lane.endings}
end


--script survey/call
-- Returns as JSON the view of the call with this `task_id`, with its place in line, or nil.
--include call_view
local task_id = args.task_id

-- A place counts the calls of this many groups. Each further group counts as one call.
local MOST_GROUPS = 1000

-- Return the sorted sets of groups that the call's group stands in, and the call's own score there.
local function lines_of(call, group)
  if not group.waits_for then return {key('ready', group.queue)}, digits((call.band or 0) * 5e14 + call.rank / 10) end
  local lines = {}
  for queue in pairs(open_limit(group.waits_for).lines) do lines[#lines + 1] = key('line', queue .. ':' .. group.waits_for) end
  return lines, call.rank
end

local function place_among_groups(call, group)
  local lines, score = lines_of(call, group)
  -- Each group up to the call's own counts once, and then adds its further calls that go first.
  local place, left = redis.call('ZCOUNT', key('group', group.name), '-inf', call.rank) - 1, MOST_GROUPS
  for _, line in ipairs(lines) do
    local found = redis.call('ZRANGEBYSCORE', line, '-inf', score, 'WITHSCORES', 'LIMIT', 0, left)
    place, left = place + redis.call('ZCOUNT', line, '-inf', score), left - math.floor(#found / 2)
    for i = 1, #found, 2 do
      local is_more_urgent = not group.waits_for and tonumber(found[i + 1]) < (call.band or 0) * 5e14
      if found[i] ~= group.name then
        place = place + redis.call('ZCOUNT', key('group', found[i]), '-inf', is_more_urgent and '+inf' or call.rank) - 1
      end
    end
  end
  return math.max(place, 1)
end

local call = open('calls', redis.call('HGET', base .. 'ids', task_id) or '')
call = call and call.after and open('calls', call.after) or call  -- a retry whose earlier attempt still runs
local view = view_of(call)
if not view then return false end
if call.state == 'parked' then
  view.position = redis.call('ZRANK', key('parked', call.lane), call.name) + 1
  view.ahead = views_in_slots(call.lane, 5)
elseif call.state == 'waiting' then
  view.position = place_among_groups(call, open('groups', call.group))
end
view.leader = call.awaits and redis.call('HGET', base .. 'leaders', call.awaits) or call.leader
return cjson.encode(view)


--script survey/calls
-- Returns as JSON the views of the calls with these `ids`, leaving out those that have ended.
--include call_view
local ids = args.ids

return cjson.encode(views_of(ids))


--script survey/groups
-- Returns as JSON the `cursor` of the next page, and then each group on this page. See GroupView.
--include scheduler_records
local cursor = args.cursor

local page = redis.call('HSCAN', base .. 'groups', cursor, 'COUNT', 100)
local found = {page[1]}
for i = 1, #page[2], 2 do
  local group, limits = open('groups', page[2][i]), {}
  if group then
    for index, need in ipairs(group.needs) do limits[index] = need.name end
    local waiting = key('group', group.name)
    found[#found + 1] = {group.name, group.queue, group.route, has_workers(group.served_by), limits, group.calls,
      redis.call('ZCARD', waiting), digits(select(2, first_of(waiting)) or 0), digits(micros)}
  end
end
return cjson.encode(found)


--script survey/lane
-- Returns as JSON one `lane`: up to `slots` of the calls in its slots, its bursts, and `parked` calls from `offset` on.
--include call_view
--include lane_length
local lane, slots, offset, parked = open_lane(args.lane), args.slots, args.offset, args.parked

local bursts = {}
for _, id in pairs(lane.bursts) do bursts[#bursts + 1] = id end
local page = parked > 0 and redis.call('ZRANGE', key('parked', lane.name), offset, offset + parked - 1) or {}
return cjson.encode({length = length_of(lane), used = lane.used, limit = lane.limit, paused = lane.paused or false,
  slots = views_in_slots(lane.name, slots), bursts = views_of(bursts), parked = views_of(page)})


--script survey/lanes
-- Returns as JSON the `cursor` of the next page, and then the length of each lane on this page.
--include lane_length
local cursor = args.cursor

local page = redis.call('HSCAN', base .. 'lanes', cursor, 'COUNT', 200)
local found = {page[1]}
for i = 1, #page[2], 2 do found[#found + 1] = length_of(open_lane(page[2][i])) end
return cjson.encode(found)


--script survey/limit
-- Returns {how many threads wait for the limit `name`, its back-off's end in microseconds or 0, 1 if it is paused}.
--include scheduler_records
local name = args.name

local start, limit = args.limits .. '{' .. name .. '}:', open_limit(name)
local threads, backs_off_until = 0, 0
if string.find(name, '^rate:') then
  threads = redis.call('ZCOUNT', start .. 'deadlines', digits(micros), '+inf')
  backs_off_until = tonumber(redis.call('HGET', start .. 'state', 'until')) or 0
else
  local stands_for_calls = limit.entry and is_live(start .. 'waiters', limit.entry, now)
  threads = redis.call('ZCOUNT', start .. 'waiters', '(' .. digits(now), '+inf') - (stands_for_calls and 1 or 0)
end
return {threads, backs_off_until > micros and backs_off_until or 0, limit.paused and 1 or 0}


--script survey/workers
-- Returns each live worker of a `broker`, with the ms since it last checked in.
--include scheduler_records
local broker = args.broker

local found = redis.call('ZRANGEBYSCORE', key('workers', broker), digits(now), '+inf', 'WITHSCORES')
for i = 2, #found, 2 do found[i] = now + args.lease - found[i] end
return found
