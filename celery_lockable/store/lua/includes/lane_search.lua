-- Finding one call in a lane, in a time that does not grow with the lane's length.
--include lane

-- Return the index of an entry in the waiting list, or nothing. Deep in the list it is found by its time.
local function index_of(lane, parked_ms, call)
  local entry, length = parked_ms .. ':' .. call, redis.call('LLEN', lane.waiting)
  local index = redis.call('LPOS', lane.waiting, entry, 'MAXLEN', 10000)
  if index or length <= 10000 then return index end
  local low, high = 10000, length
  while low < high do
    local middle = math.floor((low + high) / 2)
    local its_ms = tonumber(string.match(redis.call('LINDEX', lane.waiting, middle), '^%d+'))
    if its_ms < tonumber(parked_ms) then low = middle + 1 else high = middle end
  end
  for offset, other in ipairs(redis.call('LRANGE', lane.waiting, low, low + 999)) do
    if other == entry then return low + offset - 1 end
  end
end

-- Return the token and the record of the call's slot, or nothing.
local function slot_of(lane, call)
  local slots, quoted = redis.call('HGETALL', lane.slots), '"call":' .. cjson.encode(call)
  for i = 2, #slots, 2 do
    if string.find(slots[i], quoted, 1, true) then return slots[i - 1], cjson.decode(slots[i]) end
  end
end

local function is_cancelled(lane, call)
  return redis.call('HEXISTS', lane.calls, cancelled_mark(call)) == 1
end

-- Return a call's place in line, where 1 is next. Beyond 10,000 it may count calls that were cancelled.
local function position_at(lane, index)
  local position = index + 1
  if index == 0 or index > 10000 or redis.call('HEXISTS', lane.calls, 'cancelled') == 0 then return position end
  for first = 0, index - 1, 1000 do
    local marks = redis.call('LRANGE', lane.waiting, first, math.min(first + 999, index - 1))
    for i, entry in ipairs(marks) do marks[i] = cancelled_mark(string.match(entry, ':(.*)')) end
    for _, mark in ipairs(redis.call('HMGET', lane.calls, unpack(marks))) do
      if mark then position = position - 1 end
    end
  end
  return position
end

-- Return a stored message without its body.
local function head_of(lane, call)
  local message = redis.call('HGET', lane.calls, call) or ''
  return string.sub(message, 1, (string.find(message, '\n', 1, true) or 1) - 1)
end

-- Return the heads of up to five of the calls that have a slot.
local function slot_heads(lane)
  local page, heads = redis.call('HSCAN', lane.slots, 0, 'COUNT', 10)[2], {}
  for i = 2, math.min(#page, 10), 2 do heads[i / 2] = head_of(lane, cjson.decode(page[i]).call) end
  return heads
end
