--library scheduler_records
-- The scheduler's records. A script reads each at most once, changes it in memory, and writes it back as it closes.
-- store/keys.py lists the keys. A script's one key, `base`, is the start of them all, and its first argument is JSON.
--
--   a call     `task`, `task_id`, `group`, `lane`, `state`, and `order`, which is its arrival in microseconds
--   a group    the calls with one `queue` and the same run limits, its `needs`. It counts its `calls`, and among them
--              those that are `published`, `running` and `ending`.
--   a lane     its `limit` and any `override`, how many slots are `used`, how many calls are `parked`, `paused` and the
--              `failure` that paused it, when it `backs_off_until`, and its key's `bursts`
--   a limit    its `lines`, one for each queue, any group's precedence (`claim`), and `paused`. A rate also counts the
--              `groups` that need it, and keeps the newest call's `value` for as long as there is one.
--include clock
--include even_if_full
local base, args = KEYS[1], cjson.decode(ARGV[1])
local now, micros = read_clock()
local GRACE_MS = 1000  -- how long a turn, or a death, waits for a worker to come
local LATE_MS = 200  -- a timer that is this far overdue shows that nobody has kept time
local AT_ONCE = 40  -- the most calls that a script handles
local opened, stored = {calls = {}, groups = {}, lanes = {}, limits = {}}, {calls = {}, groups = {}, lanes = {}, limits = {}}
local new_timers, last_number = {}, nil
-- By name, what each call was when the script read it: see `count_changes`.
local calls_were = {}
-- The queues, or brokers, whose workers have something new to do. The values are true.
local queues_to_wake = {}

local function key(kind, name)
  return base .. kind .. ':' .. name
end

-- Return the start of the keys that a lock, a semaphore or a rate shares with threads. `name` has its kind in front.
local function keys_of_limit(name)
  return args.limits .. '{' .. name .. '}:'
end

-- Return the first member of a sorted set, and its score.
local function first_of(sorted_set)
  local found = redis.call('ZRANGE', sorted_set, 0, 0, 'WITHSCORES')
  return found[1], tonumber(found[2])
end

-- Return a number above all earlier ones, as text. Arrivals, ranks and fences are such numbers.
local function next_number()
  last_number = math.max((last_number or tonumber(redis.call('HGET', base .. 'state', 'number')) or 0) + 1, micros)
  return digits(last_number)
end

-- Return when a call is due, if it waits for nothing but a time.
local function due_time(call)
  return call.state == 'delayed' and not call.after and call.due_at or nil
end

-- Return a record, or nothing. One that cannot be read is set aside, so that it cannot fail every later script.
local function open(kind, name)
  if opened[kind][name] == nil then
    local text, record = redis.call('HGET', base .. kind, name), false
    if text then
      local is_json, decoded = pcall(cjson.decode, text)
      record = is_json and type(decoded) == 'table' and decoded
      if record then record.name = name else redis.call('HSET', base .. 'set-aside', kind .. ':' .. name, text) end
    end
    if record and kind == 'calls' then calls_were[name] = {group = record.group, state = record.state, due = due_time(record)} end
    opened[kind][name], stored[kind][name] = record, text
  end
  return opened[kind][name] or nil
end

local function create(kind, name, record)
  record.name, opened[kind][name] = name, record
  return record
end

local function delete(kind, name)
  opened[kind][name] = false
end

local function open_lane(name)
  return open('lanes', name) or create('lanes', name, {used = 0, parked = 0, endings = 0, bursts = {}})
end

local function limit_of(lane)
  return lane.override and lane.override.value or lane.limit or 1
end

local function cost_of(call, need)
  return call.costs and call.costs[need.name] or 1
end

local function open_limit(name)
  return open('limits', name) or create('limits', name, {lines = {}})
end

-- Set a timer, or remove it if no time is given. A timer's name is a letter for its kind, and then the name of a
-- record: see step.lua.
local function set_timer(name, at)
  new_timers[name] = at or false
end

local function save_timers()
  local added, removed = {}, {}
  for name, at in pairs(new_timers) do
    if at then
      added[#added + 1] = digits(math.ceil(at))
      added[#added + 1] = name
    else
      removed[#removed + 1] = name
    end
    new_timers[name] = nil
  end
  for i = 1, #added, 1000 do redis.call('ZADD', base .. 'timers', unpack(added, i, math.min(i + 999, #added))) end
  for i = 1, #removed, 1000 do redis.call('ZREM', base .. 'timers', unpack(removed, i, math.min(i + 999, #removed))) end
end

local function is_unused(kind, record)
  if kind == 'lanes' then
    local is_held = record.paused or record.override or (record.backs_off_until or 0) > now
    return record.used + record.parked + record.endings == 0 and not (is_held or next(record.bursts))
  end
  return kind == 'limits' and not (next(record.lines) or record.claim or record.entry or record.paused or record.groups)
end

-- Add to a count in a record. A count of 0 is left out.
local function add_to_count(record, field, amount)
  local count = (record[field] or 0) + amount
  record[field] = count > 0 and count or nil
end

-- Bring each group's counts and its set of `due` calls up to date, so that `demand` need not read any call.
local function count_changes()
  local is_counted = {published = true, running = true, ending = true}
  for name, call in pairs(opened.calls) do
    local was, state, due = calls_were[name] or {}, call and call.state or nil, call and due_time(call) or nil
    local group_name = call and call.group or was.group
    local group = state ~= was.state and group_name and open('groups', group_name)
    if group and was.state and is_counted[was.state] then add_to_count(group, was.state, -1) end
    if group and state and is_counted[state] then add_to_count(group, state, 1) end
    if due ~= was.due and due then
      redis.call('ZADD', key('due', group_name), digits(due), name)
    elseif due ~= was.due then
      redis.call('ZREM', key('due', group_name), name)
    end
  end
end

local function save_records()
  count_changes()
  for kind, records in pairs(opened) do
    for name, record in pairs(records) do
      if record and not is_unused(kind, record) then
        record.name = nil
        local text = cjson.encode(record)
        if text ~= stored[kind][name] then redis.call('HSET', base .. kind, name, text) end
      elseif stored[kind][name] then
        redis.call('HDEL', base .. kind, name)
      end
    end
  end
  if last_number then redis.call('HSET', base .. 'state', 'number', digits(last_number)) end
end

-- Return whether a worker of this queue has been heard from within a lease.
local function has_workers(queue)
  return redis.call('ZCOUNT', key('workers', queue), digits(now), '+inf') > 0
end
