--script migration/look
-- Look for stored format 1. Each key is the start of one shard's keys, and `channel` is the one that old workers hear.
-- Returns {how many old workers listen, then for each shard 2 if it has calls or pauses, 1 if it once had, or else 0}.
local shards, channel = KEYS, ARGV[1]

local listeners = redis.pcall('PUBSUB', 'NUMSUB', channel)  -- a user may be denied this
local found = {listeners[2] or 0}
for index, shard in ipairs(shards) do
  local is_in_use = redis.call('EXISTS', shard .. 'due', shard .. 'purged', shard .. 'ids', shard .. 'movers', shard .. 'half-moved') > 0
  local was_used = redis.call('EXISTS', shard .. 'tickets') == 1
  is_in_use = is_in_use or (was_used and redis.call('HSCAN', shard .. 'tickets', 0, 'MATCH', 'paused:*', 'COUNT', 1000)[2][1])
  found[index + 1] = is_in_use and 2 or was_used and 1 or 0
end
return found


--script migration/take
-- Take a chunk of calls out of one shard's old lanes. It stays in the list `moving:BROKER`, where no old process can
-- change it, until a later run names it as `done`. A chunk that is there already is returned first,
-- but its own worker has it to itself for a while, unless this one is `in_a_hurry`.
-- `cursor` says where the search for lanes goes on. Without it, only lanes that are half moved are looked at.
-- `tasks` are the names that the worker knows, and `age` is the ms since it started.
-- Returns {the reply as JSON, then for each item of the chunk its JSON and its message}. scheduled_calls/migration.py has the fields.
--include clock
--include even_if_full
local shard, args = KEYS[1], cjson.decode(ARGV[1])

local MOST_ITEMS, MOST_BYTES, MICROS_ALONE = 200, 2000000, 2000000
local now, micros = read_clock()
local due, tickets, purged = shard .. 'due', shard .. 'tickets', shard .. 'purged'
local movers, half_moved = shard .. 'movers', shard .. 'half-moved'
local reply, chunk, bytes, first_task, seen = {cursor = args.cursor}, {}, 0, nil, {}

local function decoded(text)
  local is_json, value = pcall(cjson.decode, text or '')
  return is_json and type(value) == 'table' and value or {}
end

-- Return a stored message's task and id. In Celery's first protocol, only our own header has them.
local function names_in(message)
  local headers = decoded(string.match(message or '', '^[^\n]*'))[5]
  if type(headers) ~= 'table' then return end
  if not headers.task then headers = decoded(headers.lockable) end
  return headers.task, headers.id
end

-- Return false for a task that this worker lacks. It may be another app's, which shares the Redis but not the broker.
local function is_ours(message)
  local task = names_in(message)
  if task and not args.tasks[task] then return false end
  first_task = first_task or task
  return true
end

local function is_full()
  return #chunk >= 2 * MOST_ITEMS or bytes >= MOST_BYTES
end

local function put(item, message)
  chunk[#chunk + 1] = cjson.encode(item)
  chunk[#chunk + 1] = message
  bytes = bytes + #message
end

local function deadline_of(member)
  return tonumber(redis.call('ZSCORE', due, member)) or 0
end

-- Return the first page of a hash that has any fields, as a flat list.
local function some_of(hash, count)
  local page = redis.call('HSCAN', hash, 0, 'COUNT', count)
  while page[1] ~= '0' and not page[2][1] do page = redis.call('HSCAN', hash, page[1], 'COUNT', count) end
  return page[2]
end

-- Return whether an old process may still act on the slot, and note in the reply what that means for this worker.
local function is_in_use(slot)
  if slot.due_in <= 0 or slot.state == 'queued' or (slot.asleep and not slot.id) then return false end
  local is_recent = now - (slot.since or 0) < args.age
  -- An old caller that is still at work would not find its burst again, so a recent burst stays until it is due.
  if slot.asleep and not is_recent then return false end
  if slot.state == 'held' or slot.state == 'running' or slot.state == 'finishing' then reply.has_old_worker = true end
  reply.must_wait = reply.must_wait or not is_recent
  reply.due_in = math.min(reply.due_in or slot.due_in, slot.due_in)
  return true
end

-- Return the ms at which the slot's call joined the lane. Version 0.1 did not keep that.
local function arrival_of(slot, message)
  local _, task_id = names_in(message)
  local entry = type(task_id) == 'string' and redis.call('HGET', shard .. 'ids', string.sub(redis.sha1hex(task_id), 1, 22))
  return math.min(tonumber(string.match(entry or '', '^%d+')) or now, slot.since or now)
end

-- Return some of the lane's slots, oldest first, or nothing if an old process may still act on one of them.
local function open_slots(lane)
  local found, fields = {}, some_of(lane.slots, MOST_ITEMS)
  for i = 1, #fields, 2 do
    local slot = decoded(fields[i + 1])
    slot.token, slot.due_in = fields[i], deadline_of(fields[i] .. ':' .. lane.name) - now
    if not is_in_use(slot) then
      slot.arrival = arrival_of(slot, redis.call('HGET', lane.calls, slot.call or ''))
      found[#found + 1] = slot
    elseif not slot.asleep then
      return
    end
  end
  table.sort(found, function(a, b) return a.arrival < b.arrival or (a.arrival == b.arrival and a.token < b.token) end)
  return found
end

-- Move a call to the chunk. Its place is its arrival in microseconds. Places rise along the lane, even within one ms.
local function take_call(lane, call, arrival, slot)
  local message = redis.call('HGET', lane.calls, call)
  local is_cancelled = redis.call('HDEL', lane.calls, 'cancelled:' .. call) == 1  -- `purged` has its real message
  redis.call('HDEL', lane.calls, call)
  if is_cancelled or not message then return end
  lane.place = math.max(lane.place + 1, arrival * 1000)
  put({lane = lane.name, place = digits(lane.place), slot = slot, limit = lane.limit, leader = lane.leader,
    is_paused = lane.is_paused}, message)
end

local function take_slots(lane, slots, next_arrival)
  for _, slot in ipairs(slots) do
    if is_full() then return end
    local member = slot.token .. ':' .. lane.name
    redis.call('HDEL', lane.slots, slot.token)
    redis.call('ZREM', due, member, 'stop-' .. member)
    redis.call('ZREM', shard .. 'sent', member)
    if redis.call('HDEL', lane.calls, 'aside:' .. slot.token) == 1 then redis.call('HINCRBY', lane.calls, 'aside', -1) end
    take_call(lane, slot.call or '', math.min(slot.arrival, next_arrival or now), slot)
  end
end

local function take_waiting(lane)
  for _ = 1, MOST_ITEMS do
    local entry = not is_full() and redis.call('LPOP', lane.waiting)
    if not entry then return end
    local arrival, call = string.match(entry, '^(%d+):(.*)')
    if call then take_call(lane, call, tonumber(arrival)) end
  end
end

local function take_lane(name)
  if seen[name] or is_full() then return end
  seen[name] = true
  local lane = {name = name, slots = shard .. 'slots:' .. name, waiting = shard .. 'waiting:' .. name, calls = shard .. 'calls:' .. name}
  local slots = open_slots(lane)
  if not slots then
    if redis.call('HEXISTS', half_moved, name) == 1 then reply.must_wait, reply.due_in = true, 20 end
    return
  end
  local next_arrival, next_call = string.match(redis.call('LINDEX', lane.waiting, 0) or '', '^(%d+):(.*)')
  local settings = redis.call('HMGET', lane.calls, 'limit', 'leader', 'moves:to')
  local first = redis.call('HGET', lane.calls, slots[1] and slots[1].call or next_call or '')
  if not is_ours(first) and settings[3] ~= args.broker then return end

  local progress = decoded(redis.call('HGET', half_moved, name))
  lane.limit, lane.leader = tonumber(settings[1]), settings[2] or nil
  lane.place, lane.is_paused = tonumber(progress.place) or 0, progress.is_paused
  if redis.call('HDEL', tickets, 'paused:' .. name) == 1 then
    lane.is_paused = true
    put({lane = name, pauses = true}, '')
  end
  take_slots(lane, slots, tonumber(next_arrival))
  if redis.call('EXISTS', lane.slots) == 0 then take_waiting(lane) end

  local has_more = redis.call('EXISTS', lane.waiting, slots[1] and lane.slots or lane.waiting) > 0
  if has_more then
    redis.call('HSET', lane.calls, 'moves:to', args.broker)
  elseif redis.call('EXISTS', lane.slots) == 0 then
    redis.call('UNLINK', lane.calls)
  end
  if has_more or lane.place >= now * 1000 then  -- the next call may come within this ms
    redis.call('HSET', half_moved, name, cjson.encode({place = digits(lane.place), is_paused = lane.is_paused}))
    reply.has_more = has_more or reply.has_more
  else
    redis.call('HDEL', half_moved, name)
  end
end

-- Take the purged or cancelled calls whose ending nobody has recorded. A canceller first has a lease in which to do so.
local function take_purged()
  local fields = some_of(purged, MOST_ITEMS)
  for i = 1, #fields, 2 do
    local deadline = deadline_of('cancel-' .. fields[i])
    if deadline <= now and not is_full() and is_ours(fields[i + 1]) then
      put({lane = string.match(fields[i], ':(.*)'), ending = deadline > 0 and 'cancelled' or 'purged'}, fields[i + 1])
      redis.call('HDEL', purged, fields[i])
      redis.call('ZREM', due, 'cancel-' .. fields[i])
    end
  end
end

-- Find lanes to take in `due`, which has "<token>:<lane>" for each slot, and then among the pauses.
-- A lane without a slot has calls only if it is paused.
local function search_for_lanes()
  local page = redis.call('ZSCAN', due, args.cursor, 'COUNT', 50)
  for i = 1, #page[2], 2 do
    local member = page[2][i]
    local cancelled, token, name = string.match(member, '^cancel%-(.*)'), string.match(member, '^([^:]*):(.*)')
    if not cancelled then take_lane(name) end
    local hash, field = cancelled and purged or shard .. 'slots:' .. name, cancelled or string.gsub(token, '^stop%-', '')
    if redis.call('HEXISTS', hash, field) == 0 then redis.call('ZREM', due, member) end
  end
  if is_full() then return end
  if page[1] ~= '0' then
    reply.cursor = page[1]
    return
  end
  local size, pauses = #chunk, redis.call('HSCAN', tickets, 0, 'MATCH', 'paused:*', 'COUNT', 1000)[2]
  for i = 1, #pauses, 2 do take_lane(string.sub(pauses[i], 8)) end
  take_purged()
  if #chunk == size then reply.cursor = nil end
end

local function chunk_of(broker, name)
  local items = redis.call('LRANGE', shard .. 'moving:' .. broker, 0, -1)
  reply.chunk = {broker, name}
  table.insert(items, 1, cjson.encode(reply))
  return items
end

even_if_full(due)
if args.done and decoded(redis.call('HGET', movers, args.done[1])).name == args.done[2] then
  redis.call('HDEL', movers, args.done[1])
  redis.call('UNLINK', shard .. 'moving:' .. args.done[1])
end
local left = redis.call('HGETALL', movers)
for i = 1, #left, 2 do
  local earlier = decoded(left[i + 1])
  if left[i] == args.broker or args.tasks[earlier.task or ''] then
    reply.has_more = earlier.has_more
    if args.in_a_hurry or micros > tonumber(earlier.name) + MICROS_ALONE then return chunk_of(left[i], earlier.name) end
    return {cjson.encode({is_busy = true, must_wait = earlier.has_more, due_in = 250})}
  end
end

local unfinished = some_of(half_moved, 100)
for i = 1, #unfinished, 2 do take_lane(unfinished[i]) end
if args.cursor and not reply.has_more then search_for_lanes() end
if not chunk[1] then
  if redis.call('EXISTS', due, purged, half_moved) == 0 then redis.call('UNLINK', shard .. 'ids') end
  return {cjson.encode(reply)}
end
local name = digits(micros)
redis.call('RPUSH', shard .. 'moving:' .. args.broker, unpack(chunk))
redis.call('HSET', movers, args.broker, cjson.encode({name = name, task = first_task, has_more = reply.has_more}))
return chunk_of(args.broker, name)


--script migration/receive
-- Check the `ticket` that an old `lane` gave a message, and note that the lane moves to this worker's `broker`.
-- Returns 'stored' if the old lane still has calls, 'forgotten' if Redis has lost the ticket, or else 'moved'.
--include even_if_full
local shard = KEYS[1]
local lane, ticket, broker = unpack(ARGV)

-- For each life of Redis, `tickets` has the first and the last that it gave out. Version 0.1's tickets name no life.
local fence, life = string.match(ticket, '^(%d+)-(%w+)$')
if fence then
  local first, last = string.match(redis.call('HGET', shard .. 'tickets', life) or '', '(%d+) (%d+)')
  if not first or tonumber(fence) < tonumber(first) or tonumber(fence) > tonumber(last) then return 'forgotten' end
end
local calls, slots = shard .. 'calls:' .. lane, shard .. 'slots:' .. lane
if redis.call('EXISTS', calls) == 0 then return redis.call('EXISTS', shard .. 'movers') == 1 and 'stored' or 'moved' end

even_if_full(shard .. 'due')
redis.call('HSET', calls, 'moves:to', broker)
local text = redis.call('HGET', slots, ticket)
local slot = text and cjson.decode(text)
if slot and slot.state == 'sending' then  -- its sender has yet to say that it is published
  slot.state = 'queued'
  redis.call('HSET', slots, ticket, cjson.encode(slot))
end
return 'stored'


--script migration/rate
-- On a Cluster, give a rate's new key the debt that its old key has `paid` up to, in microseconds. Returns nil.
--include rate
local keys, threads = KEYS, KEYS[2]
local paid = tonumber(ARGV[1])

even_if_full(threads)
local _, micros = read_clock()
local rate = open_rate(keys, micros)
rate.paid = math.max(rate.paid, paid)
save_rate(rate)


--script scheduler/restore_migrated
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
  if lane.used >= limit_of(lane) then take_slot_back(lane, call) end
  if lane.used >= limit_of(lane) and not ending then return false end
  take_slot(lane, call)
  return true
end

even_if_full(base .. 'timers')
local call = open('calls', id)
if call and call.why == 'burst' then
  call.opened_at = math.min(call.opened_at, opened_at or now)
elseif not (call and call.why == 'migration') then
  -- An earlier run of this script has restored the call.
elseif ending then
  if ending == 'died' then take_its_slot(call) end
  end_unrun(call, ending)
elseif take_its_slot(call) then
  delay(call, 'retry', ms)
else
  stop_waiting(call)
  park(open_lane(call.lane), call)
end
return close({})
