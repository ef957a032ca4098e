--library scheduler_groups
-- Who may start next. Calls with one queue and the same limits form a group, in order of rank. Only groups stand in
-- a queue's ready set or a limit's line, each with the rank of its first call. So a start never moves a backlog.
--
-- A limit has a line for each queue. When it has room, a line's first group becomes ready, and stays in the line.
-- `limit.lines[queue]` is when that happened, or 0. If no worker comes within a second, other queues may pass it.
--include scheduler_limits
-- A group that has changed lines this often takes *precedence* at its limits, and younger groups then wait for it.
-- A limit's record has that in its field `claim`: the `group`, and its first `call` with that call's `rank`.
local MOVES_FOR_PRECEDENCE = 3
-- A call that has been ready for this long is published too, so that its queue's length shows the work.
local PUBLISH_AFTER_MS = 2000
-- By name: the limits that have changed since they were looked at, and when each that was looked at is next due.
local limits_to_look_at, next_looks = {}, {}
-- By queue: the ms until a rate lets one of its calls start.
local ready_in = {}

local function line_of(limit, queue)
  return key('line', queue .. ':' .. limit.name)
end

local function first_call(group)
  while true do
    local id = first_of(key('group', group.name))
    if not id or open('calls', id) then return id and open('calls', id) end
    redis.call('ZREM', key('group', group.name), id)
  end
end

-- Return the first group in a line, its rank and its first call.
local function first_in_line(limit, queue)
  while true do
    local name, rank = first_of(line_of(limit, queue))
    local group = name and open('groups', name)
    local call = group and first_call(group)
    if call or not name then return group, rank, call end
    redis.call('ZREM', line_of(limit, queue), name)
  end
end

local function need_of(group, name)
  for _, need in ipairs(group.needs) do
    if need.name == name then return need end
  end
end

local function look_again(need)
  limits_to_look_at[need.name] = need
end

-- As `look_again`, for a limit's name. A limit that no call has needed has nothing to look at.
local function look_again_at(name)
  local limit = open('limits', name)
  if limit and limit.need then look_again(limit.need) end
end

-- Return who has precedence. That ends when its call has left or waits for an operator, or when no worker comes for it.
local function precedence_at(limit)
  local precedence = limit.claim
  if not precedence then return end
  local call = open('calls', precedence.call)
  local group = call and call.state == 'waiting' and open('groups', call.group)
  local is_abandoned = not group or now >= (group.ready_at or now) + GRACE_MS or not has_workers(group.served_by)
  if is_abandoned or (group.waits_for and is_stopped(need_of(group, group.waits_for))) then limit.claim = nil end
  return limit.claim
end

-- Return whether a line's first group has been ready for a second, so that other queues may pass it.
local function has_had_its_second(ready_at)
  return ready_at ~= 0 and now >= ready_at + GRACE_MS
end

-- Return whether an older group, or one with precedence, goes before this group at the limit. A serial queue's calls
-- go in the order of its messages, so one of them never waits for another in a limit's line.
local function must_let_another_go_first(limit, group, rank)
  local precedence = precedence_at(limit)
  if precedence and precedence.group == group.name then return false end
  if precedence and tonumber(precedence.rank) < rank then return true end
  for queue, ready_at in pairs(limit.lines) do
    local is_own = queue == group.queue
    if (is_own and group.route ~= 'serial') or not (is_own or has_had_its_second(ready_at)) then
      local name, its_rank = first_of(line_of(limit, queue))
      if name and name ~= group.name and its_rank < rank then return true end
    end
  end
  return false
end

-- Return the first limit that keeps a call from starting. Rates come first, so no permit waits for one. A call that
-- has no rank yet goes after all others.
local function find_obstacle(group, call)
  local rank = tonumber(call.rank) or math.huge
  for _, need in ipairs(group.needs) do
    if wait_for_room(need, call) > 0 or must_let_another_go_first(open_limit(need.name), group, rank) then return need end
  end
end

-- Put a group in its queue's ready set. In a ready set, a more urgent `band` of priority comes before an earlier rank.
-- The score must stay below 2^53.
local function make_ready(group, call)
  redis.call('ZADD', key('ready', group.queue), digits((call.band or 0) * 5e14 + call.rank / 10), group.name)
  queues_to_wake[group.queue] = true
  if group.needs[1] and not (group.ready_at and group.route == 'taken') then
    set_timer('G' .. group.name, now + (group.route == 'taken' and PUBLISH_AFTER_MS or 0))
  end
  group.ready_at = group.ready_at or now
end

local function make_unready(group)
  if not group.ready_at then return end
  group.ready_at = nil
  redis.call('ZREM', key('ready', group.queue), group.name)
  if group.needs[1] then set_timer('G' .. group.name) end
end

local function leave_limits_line(group)
  if not group.waits_for then return end
  local limit = open_limit(group.waits_for)
  if first_of(line_of(limit, group.queue)) == group.name then limit.lines[group.queue] = 0 end
  redis.call('ZREM', line_of(limit, group.queue), group.name)
  look_again(need_of(group, group.waits_for))
  group.waits_for = nil
end

-- Make younger groups wait for this one at each of its limits. During a long wait for a rate, that goes only for the
-- rates that are as slow. Any other limit would stand idle.
local function take_precedence(group, call, obstacle)
  local function time_per_start(need)
    return need.interval and open_shared(need).interval * cost_of(call, need) or 0
  end
  local is_long = obstacle.interval and wait_for_room(obstacle, call) > 250
  for _, need in ipairs(group.needs) do
    local limit = open_limit(need.name)
    local precedence = precedence_at(limit)
    if is_long and (time_per_start(need) < time_per_start(obstacle) or open_shared(obstacle).backs_off_until > micros) then
      if precedence and precedence.group == group.name then limit.claim = nil end
    elseif not precedence or tonumber(call.rank) < tonumber(precedence.rank) then
      limit.claim = {group = group.name, call = call.name, rank = call.rank}
    end
    look_again(need)
  end
end

-- Put a group where its first call belongs: in the ready set, or in the line of the limit that refuses it.
local function place_group(group)
  local call = first_call(group)
  local obstacle = call and find_obstacle(group, call)
  if call and not obstacle then
    if group.waits_for then redis.call('ZADD', line_of(open_limit(group.waits_for), group.queue), call.rank, group.name) end
    return make_ready(group, call)
  end
  make_unready(group)
  if group.waits_for and not (obstacle and obstacle.name == group.waits_for) then
    leave_limits_line(group)
    group.moves = call and (group.moves or 0) + 1 or nil
  end
  if not call then return end
  local limit = open_limit(obstacle.name)
  group.waits_for = obstacle.name
  redis.call('ZADD', line_of(limit, group.queue), call.rank, group.name)
  if not limit.lines[group.queue] or first_of(line_of(limit, group.queue)) == group.name then limit.lines[group.queue] = 0 end
  look_again(obstacle)
  if (group.moves or 0) >= MOVES_FOR_PRECEDENCE then take_precedence(group, call, obstacle) end
end

-- Make ready the first group of each line that the limit has room for, and note when to look again.
local function look_at(limit)
  local look_at_ms, highest_cost = precedence_at(limit) and now + GRACE_MS / 2 or math.huge, 0
  for queue, ready_at in pairs(limit.lines) do
    local group, rank, call = first_in_line(limit, queue)
    local precedence = limit.claim
    local ahead = precedence and open('groups', precedence.group)
    if ahead and ahead.queue == queue and ahead.waits_for == limit.name then
      group, rank, call = ahead, tonumber(precedence.rank), first_call(ahead)
    end
    local need = group and need_of(group, limit.name)
    local wait = group and wait_for_room(need, call)
    highest_cost = math.max(highest_cost, group and cost_of(call, need) or 0)
    if not group then
      limit.lines[queue] = nil
    elseif wait == 0 and not must_let_another_go_first(limit, group, rank) then
      if not group.ready_at then make_ready(group, call) end
      if ready_at == 0 then limit.lines[queue] = now end
      if not has_had_its_second(limit.lines[queue]) then look_at_ms = math.min(look_at_ms, limit.lines[queue] + GRACE_MS) end
    elseif not group.ready_at then
      if wait > 0 and wait < (ready_in[queue] or math.huge) then ready_in[queue] = wait end
      -- A release by a thread may go unheard, and a rate's value may be changed by one.
      look_at_ms = math.min(look_at_ms, now + (wait > 0 and wait < math.huge and math.min(wait, args.lease) or GRACE_MS))
    end
  end
  next_looks[limit.name], shared[limit.name].calls_cost = look_at_ms, highest_cost
end

local function look_at_changed_limits()
  for name, need in pairs(limits_to_look_at) do
    limits_to_look_at[name] = nil
    open_shared(need)
    look_at(open_limit(name))
  end
end

-- Write back each limit that this script has read, and set its timer. Looking at one limit may read another.
local function close_limits()
  repeat
    look_at_changed_limits()
    for name, it in pairs(shared) do
      if not next_looks[name] then look_again(it.need) end
    end
  until not next(limits_to_look_at)
  for name, it in pairs(shared) do
    local limit = open_limit(name)
    local calls_wait = limit.claim ~= nil
    for _, ready_at in pairs(limit.lines) do calls_wait = calls_wait or not has_had_its_second(ready_at) end
    calls_wait = calls_wait and not limit.paused
    local look_at_ms = it.need.interval and close_rate(it, calls_wait, next_looks[name])
      or close_permits(limit, it, calls_wait, next_looks[name])
    limit.need = it.need
    if look_at_ms < math.huge or stored.limits[name] then set_timer('L' .. name, look_at_ms < math.huge and look_at_ms) end
  end
end
