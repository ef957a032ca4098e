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
    attempt = call.attempt, running_for = call.state == 'running' and (now - call.started_at) / 1000 or nil,
    since = (call.opened_at or (call.first_order or call.order) / 1000) / 1000, due_in = due and (due - now) / 1000, host = call.host,
    is_paused = lane and open_lane(lane).paused, is_stopped = lane and limit_of(open_lane(lane)) == 0 or nil,
    is_stalled = call.state == 'running' and (due or now) - now < args.lease / 2 or nil, is_replaced = call.replaced,
    queue = group.route ~= 'published' and string.match(group.queue, '/(.*)') or nil, route = group.route,
    has_message = call.out, has_workers = has_workers(group.served_by), needs = group.needs,
    waits_for = group.waits_for, items = call.items, error = call.error}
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
    if view then view.in_slot_for = math.max(micros - found[i + 1], 0) / 1e6 end
    views[#views + 1] = view
  end
  return views
end


--library oldest_wait
-- Return the seconds for which a lane's first parked call has waited.
--include scheduler_records
local function oldest_wait_in(lane)
  if lane.parked == 0 then return 0 end
  local first, place = first_of(key('parked', lane.name))
  local call = first and lane.has_head_starts and open('calls', first)
  place = call and (call.place or call.order) + (call.head_start or 0) or place
  return place and math.max(micros - place, 0) / 1e6 or 0
end


--script survey/call
-- Returns the view of the call with this `task_id`, with its place in line and when it starts, or null.
--include call_view
--include rate_value
local task_id = args.task_id

-- A place counts the calls of this many groups. Each further group counts as one call.
local MOST_GROUPS = 1000
-- The groups that go first, each with how many of its calls do. The call's own group is not among them.
local groups_ahead = {}
-- The calls that go first at the same limit, but are still left to their messages, and so are in no line.
local published_ahead = {}

local function find_published_ahead(call, group)
  local limit = group.waits_for or (group.needs[1] or {}).name
  for _, id in ipairs(limit and redis.call('ZRANGEBYSCORE', key('out', limit), 1, 1, 'LIMIT', 0, MOST_GROUPS) or {}) do
    local other = open('calls', id)
    if other and tonumber(other.rank) < tonumber(call.rank) then published_ahead[#published_ahead + 1] = other end
  end
end

-- Return the sorted sets of groups that the call's group stands in, and the call's own score there.
local function lines_of(call, group)
  if not group.waits_for then return {key('ready', group.queue)}, digits((call.band or 0) * 5e14 + call.rank / 10) end
  local lines = {}
  for queue in pairs(open_limit(group.waits_for).lines) do lines[#lines + 1] = key('line', queue .. ':' .. group.waits_for) end
  return lines, call.rank
end

local function place_among_groups(call, group, in_its_group)
  local lines, score = lines_of(call, group)
  -- Each group up to the call's own counts once, and then adds its further calls that go first.
  local place, left = in_its_group - 1, MOST_GROUPS
  for _, line in ipairs(lines) do
    local found = redis.call('ZRANGEBYSCORE', line, '-inf', score, 'WITHSCORES', 'LIMIT', 0, left)
    place, left = place + redis.call('ZCOUNT', line, '-inf', score), left - math.floor(#found / 2)
    for i = 1, #found, 2 do
      local is_more_urgent = not group.waits_for and tonumber(found[i + 1]) < (call.band or 0) * 5e14
      if found[i] ~= group.name then
        local count = redis.call('ZCOUNT', key('group', found[i]), '-inf', is_more_urgent and '+inf' or call.rank)
        place, groups_ahead[#groups_ahead + 1] = place + count - 1, {found[i], count}
      end
    end
  end
  return math.max(place, 1)
end

local function group_needs(group_name, need)
  for _, each in ipairs((open('groups', group_name) or {}).needs or {}) do
    if each.name == need.name then return true end
  end
end

-- Return the units that the first `count` calls of a group use at a rate. It reads up to `most` of their costs.
local function units_of(group_name, count, need, most)
  if count < 1 or not group_needs(group_name, need) then return 0 end
  local ids, total = redis.call('ZRANGE', key('group', group_name), 0, math.min(count, most) - 1), 0
  for _, id in ipairs(ids) do total = total + cost_of(open('calls', id) or {}, need) end
  return ids[1] and total / #ids * count or 0
end

-- Estimate the units that the calls ahead use at a rate, from 50 calls of the call's own group and 5 of 30 others.
local function units_ahead(call, need, position, in_its_group)
  local units, counted = 0, 0
  for i = 1, math.min(#groups_ahead, 30) do
    local name, count = unpack(groups_ahead[i])
    units, counted = units + units_of(name, count, need, 5), counted + count
  end
  units = units * (position - in_its_group - #published_ahead) / math.max(counted, 1)
  for _, other in ipairs(published_ahead) do units = units + (group_needs(other.group, need) and cost_of(other, need) or 0) end
  return units + units_of(call.group, in_its_group - 1, need, 50)
end

-- Return the seconds until the call's rates have let it and the calls ahead start. Return nothing if it has no rate,
-- or waits for a permit or an operator.
local function time_at_rates(call, group, position, in_its_group)
  if group.waits_for and not string.find(group.waits_for, '^rate:') then return end
  local longest
  for _, need in ipairs(group.needs) do
    local rate = need.interval and read_rate(rate_keys(keys_of_limit(need.name)), micros)
    if open_limit(need.name).paused then return end
    if rate then
      if not rate.interval then set_rate(rate, codes_value(rate, need)) end
      local opens_at = math.max(rate.backs_off_until, micros)
      rate.paid = math.max(rate.paid, opens_at) + units_ahead(call, need, position, in_its_group) * rate.interval
      longest = math.max(longest or 0, next_start(rate, cost_of(call, need)) - micros)
    end
  end
  return longest and longest < math.huge and longest / 1e6 or nil
end

local call = open('calls', redis.call('HGET', base .. 'ids', task_id) or '')
call = call and call.after and open('calls', call.after) or call  -- a retry whose earlier attempt still runs
local view = view_of(call)
if not view then return 'null' end
if call.state == 'parked' then
  view.position = redis.call('ZRANK', key('parked', call.lane), call.name) + 1
  view.ahead = views_in_slots(call.lane, 5)
elseif call.state == 'waiting' then
  local group, in_its_group = open('groups', call.group), redis.call('ZCOUNT', key('group', call.group), '-inf', call.rank)
  find_published_ahead(call, group)
  view.position = place_among_groups(call, group, in_its_group) + #published_ahead
  view.starts_in = time_at_rates(call, group, view.position, in_its_group)
elseif due_time(call) and not view.is_paused then
  view.starts_in = math.max(call.due_at - now, 0) / 1000
end
view.leader = call.awaits and redis.call('HGET', base .. 'leaders', call.awaits) or call.leader
return cjson.encode(view)


--script survey/calls
-- Returns the views of the calls with these `ids`, leaving out those that have ended.
--include call_view
local ids = args.ids

return cjson.encode(views_of(ids))


--script survey/groups
-- Returns the `cursor` of the next page, and then each group on this page. See GroupView.
--include scheduler_records
local cursor = args.cursor

local page = redis.call('HSCAN', base .. 'groups', cursor, 'COUNT', 100)
local found = {page[1]}
for i = 1, #page[2], 2 do
  local group, limits = open('groups', page[2][i]), {}
  if group then
    for index, need in ipairs(group.needs) do limits[index] = need.name end
    local waiting = key('group', group.name)
    local first, rank = first_of(waiting)
    local head_start = first and (open('calls', first) or {}).head_start or 0
    found[#found + 1] = {group.name, group.queue, group.route, has_workers(group.served_by), limits, group.calls,
      redis.call('ZCARD', waiting), first and math.max(micros - rank - head_start, 0) / 1e6 or 0, digits(rank or 0)}
  end
end
return cjson.encode(found)


--script survey/lane
-- Returns one `lane` (see LaneInfo), with up to `slots` of the calls in its slots, its bursts, and `parked` calls from
-- `offset` on.
--include call_view
--include oldest_wait
local lane, slots, offset, parked = open_lane(args.lane), args.slots, args.offset, args.parked

local bursts = {}
for _, id in pairs(lane.bursts) do bursts[#bursts + 1] = id end
local page = parked > 0 and redis.call('ZRANGE', key('parked', lane.name), offset, offset + parked - 1) or {}
return cjson.encode({key = lane.name, waiting = lane.parked, oldest_wait = oldest_wait_in(lane), admitted = lane.used,
  limit = limit_of(lane), paused = lane.paused, unrecorded = lane.endings, failure = lane.failure,
  back_off_until = (lane.backs_off_until or 0) > now and lane.backs_off_until / 1000 or nil,
  slots = views_in_slots(lane.name, slots), bursts = views_of(bursts), parked = views_of(page)})


--script survey/lanes
-- Returns the `cursor` of the next page, and then a row for each lane on this page. See _Length in lane_info.py.
--include oldest_wait
local cursor = args.cursor

local page = redis.call('HSCAN', base .. 'lanes', cursor, 'COUNT', 200)
local found = {page[1]}
for i = 1, #page[2], 2 do
  local is_json, lane = pcall(cjson.decode, page[2][i + 1])  -- open_lane would read the record a second time
  if is_json and type(lane) == 'table' then lane.name = page[2][i] else lane = open_lane(page[2][i]) end
  found[#found + 1] = {lane.name, lane.parked, oldest_wait_in(lane), lane.endings, lane.failure ~= nil}
end
return cjson.encode(found)


--script survey/limit
-- Returns what LimitInfo says of the limit `name`, apart from its waiting calls.
--include scheduler_records
--include override
local name = args.name

local start, limit = keys_of_limit(name), open_limit(name)
local threads, backs_off_until = 0, 0
if string.find(name, '^rate:') then
  threads = redis.call('ZCOUNT', start .. 'deadlines', digits(micros), '+inf')
  backs_off_until = tonumber(redis.call('HGET', start .. 'state', 'until')) or 0
else
  local stands_for_calls = limit.entry and is_live(start .. 'waiters', limit.entry, now)
  threads = redis.call('ZCOUNT', start .. 'waiters', '(' .. digits(now), '+inf') - (stands_for_calls and 1 or 0)
end
local has_keys = redis.call('EXISTS', start .. 'state', start .. 'threads', start .. 'leases', start .. 'waiters') > 0
return cjson.encode({waiting_threads = threads, back_off_until = backs_off_until > micros and backs_off_until / 1e6 or nil,
  paused = limit.paused or false, is_in_use = stored.limits[name] and true or has_keys,
  is_stopped = (read_override(start .. 'override') or {}).value == 0})


--script survey/use
-- Returns how much of the limit `name` is `used`. If Redis knows them, it adds a rate's `burst`, and the `value`
-- that holds, which is a rate's interval or a semaphore's permits.
--include rate_value
local name = args.name

local start, limit = keys_of_limit(name), open_limit(name)
local override, value = read_override(start .. 'override'), nil
if string.find(name, '^rate:') then
  local rate = read_rate(rate_keys(start), micros)
  local used = rate.interval and math.max(rate.paid - micros, 0) / rate.interval or 0
  if not rate.interval then rate.interval, rate.burst = codes_value(rate, {name = name}) end
  override = override or {}
  return cjson.encode({value = override.value or rate.interval, burst = override.burst or rate.burst, used = used})
end
-- Only those who wait say how many permits they allow.
for queue in pairs(limit.lines) do
  local group = open('groups', first_of(key('line', queue .. ':' .. name)) or '')
  for _, need in ipairs(group and group.needs or {}) do
    if need.name == name then value = tonumber(need.permits) end
  end
end
value = override and override.value or value or tonumber(string.match(first_of(start .. 'line') or '', '^%S+ (%d+) ') or '')
return cjson.encode({value = value, used = redis.call('ZCOUNT', start .. 'leases', digits(now + 1), '+inf')})


--script survey/overrides
-- Returns the override of each of the rates, semaphores and lanes in `names`, leaving out those that have none.
--include scheduler_records
--include override
local names = args.names

local found = {}
for _, name in ipairs(names) do
  local lane = string.match(name, '^lane:(.*)')
  local override = lane and open_lane(lane).override or not lane and read_override(keys_of_limit(name) .. 'override')
  if override then
    override.name, override.age, override.at = name, (now - override.at) / 1000, nil
    if lane then override.code = open_lane(lane).limit end
    found[#found + 1] = override
  end
end
return cjson.encode(found)


--script survey/demand
-- Returns a row for some of the groups of one `queue`: see GroupDemand in demand.py. It reads up to 100
-- ready groups and 100 others, and each stands for its share of the rest.
--include rate_value
local queue = args.queue

local rows, is_unserved = {}, not has_workers(queue)

-- Return whether a running call's lease has lapsed, and no worker has come to deal with that. A late timer of another
-- kind shows no death, as a busy solo worker runs no timers. But a lease may be behind a hundred of those.
local function has_a_lapsed_lease()
  local late = redis.call('ZRANGEBYSCORE', base .. 'timers', '-inf', '(' .. digits(now - 2 * GRACE_MS), 'LIMIT', 0, 100)
  for _, timer in ipairs(late) do
    if string.sub(timer, 1, 1) == 'R' then return true end
  end
  return #late == 100
end
local workers_have_died = is_unserved and has_a_lapsed_lease()

-- Return the call whose costs stand for its group's: the first that waits, or else one that is published or due.
local function next_call_of(group)
  local id = first_of(key('group', group.name))
  local published = not id and group.published and redis.call('ZRANGEBYSCORE', key('out', group.needs[1].name), 1, 1, 'LIMIT', 0, AT_ONCE)
  for _, other in ipairs(published or {}) do
    local call = open('calls', other)
    if call and call.group == group.name then return call end
  end
  return open('calls', id or first_of(key('due', group.name)) or '')
end

-- Return the units that a limit has free, or nothing if there is no end to them. Also return what the call takes.
local function room_at(need, call)
  local start = keys_of_limit(need.name)
  if open_limit(need.name).paused then return 0, 1 end
  if need.interval then
    local rate = read_rate(rate_keys(start), micros)
    if not rate.interval then set_rate(rate, codes_value(rate, need)) end
    local cost = math.min(cost_of(call, need), rate.burst)
    if next_start(rate, cost) > micros then return 0, 1 end
    return cost > 0 and math.max(rate.burst - units_owed(rate), cost) or nil, cost
  end
  local override, taken = read_override(start .. 'override'), redis.call('ZCOUNT', start .. 'leases', digits(now + 1), '+inf')
  if is_live(start .. 'leases', 'calls', now) then taken = taken - 1 end  -- a thread has handed that permit to the calls
  if need.permits ~= 'read' then return math.max((override and override.value or tonumber(need.permits) or 1) - taken, 0), 1 end
  local holder = taken > 0 and redis.call('HGET', start .. 'records', redis.call('ZRANGE', start .. 'leases', -1, -1)[1])
  return holder and cjson.decode(holder).state ~= 'read' and 0 or nil, 1
end

local function add_row(group, stands_for)
  local waiting, running = key('group', group.name), group.running or 0
  local wanting = redis.call('ZCARD', waiting) + (group.published or 0) + redis.call('ZCOUNT', key('due', group.name), '-inf', digits(now))
  -- A call whose worker has died needs a worker too, or its lane never moves.
  if is_unserved and group.served_by == queue then
    local lost = workers_have_died and running or 0
    wanting, running = wanting + lost + (group.ending or 0), running - lost
  end
  local rooms, call = {}, wanting > 0 and group.needs[1] and next_call_of(group) or {}
  for _, need in ipairs(wanting > 0 and group.needs or {}) do
    local room, cost = room_at(need, call)
    if room then rooms[#rooms + 1] = {need.name, room, cost} end
  end
  rows[#rows + 1] = {stands_for, wanting, running, group.route == 'serial', rooms}
end

local ready = redis.call('ZRANGE', key('ready', queue), 0, 99)
local ready_count, others = redis.call('ZCARD', key('ready', queue)), {}
for _, name in ipairs(ready) do
  if open('groups', name) then add_row(open('groups', name), ready_count / #ready) end
end
for _, name in ipairs(redis.call('SRANDMEMBER', key('groups', queue), 100 + #ready)) do
  local group = open('groups', name)
  if group and not group.ready_at and #others < 100 then others[#others + 1] = group end
end
for _, group in ipairs(others) do
  add_row(group, (redis.call('SCARD', key('groups', queue)) - ready_count) / #others)
end
return cjson.encode(rows)


--script survey/workers
-- Returns each live worker of a `broker`, with the seconds that its lease has left.
--include scheduler_records
local broker = args.broker

local found, left = redis.call('ZRANGEBYSCORE', key('workers', broker), digits(now), '+inf', 'WITHSCORES'), {}
for i = 1, #found, 2 do left[found[i]] = (found[i + 1] - now) / 1000 end
return cjson.encode(left)
