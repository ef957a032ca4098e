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
