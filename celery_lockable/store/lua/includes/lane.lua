-- A lane's slots are leases in its shard's `due` set. That set never expires, so a lapsed slot is always found.
-- A slot has its `call` and a `state`:
--   sending, queued              under a ticket, which the published message carries
--   held, running, finishing     under the token of the worker that redeemed the ticket
--   replaced, stopped            under a token of its own, until the call is recorded as revoked: see `retire`
-- A slot that is `asleep` counts as sending, but has no message yet: see lane/sleep.
--include clock
--include even_if_full
--include lane_ids
--include lane_tickets

-- A lane's script starts with the seven keys of LaneKeys in keys.py, and two arguments: its name, and a lease in ms.
-- `handed` collects the slots that the caller must act on, each as {token, call, state, message}.
local function open_lane(keys, arguments)
  local now, micros = read_clock()
  return {due = keys[1], sent = keys[2], slots = keys[3], waiting = keys[4], calls = keys[5], tickets = keys[6],
    ids = keys[7], name = arguments[1], lease = tonumber(arguments[2]), now = now, micros = micros, handed = {}}
end

-- Return the name of a slot or a call in the keys that the whole shard shares.
local function member(lane, token)
  return token .. ':' .. lane.name
end

local function get_slot(lane, token)
  local slot = redis.call('HGET', lane.slots, token)
  return slot and cjson.decode(slot)
end

-- Without `ms`, the slot keeps its deadline.
local function put_slot(lane, token, slot, ms)
  redis.call('HSET', lane.slots, token, cjson.encode(slot))
  if ms then redis.call('ZADD', lane.due, digits(lane.now + ms), member(lane, token)) end
end

-- `calls` has this field for a slot that has stepped aside, and counts those as 'aside'.
local function aside_mark(token)
  return 'aside:' .. token
end

local function is_retired(token)
  return string.sub(token, 1, 4) == 'old-'
end

-- `due` has this member, at -1, while a replaced call's body runs. Its worker and its body look for it there.
local function stop_mark(lane, token)
  return 'stop-' .. member(lane, token)
end

local function remove_slot(lane, token)
  -- Only our own lanes, whose names start with a bracket, have other slots that step aside.
  if (string.sub(lane.name, 1, 1) == '(' or is_retired(token)) and redis.call('HDEL', lane.calls, aside_mark(token)) == 1 then
    redis.call('HINCRBY', lane.calls, 'aside', -1)
  end
  redis.call('HDEL', lane.slots, token)
  redis.call('ZREM', lane.due, member(lane, token), stop_mark(lane, token))
  redis.call('ZREM', lane.sent, member(lane, token))
end

-- The slot no longer counts towards the lane's limit.
local function step_aside(lane, token)
  if redis.call('HSET', lane.calls, aside_mark(token), 1) == 1 then redis.call('HINCRBY', lane.calls, 'aside', 1) end
end

-- The caller then has one lease to act on the slot.
local function hand_to_caller(lane, token, slot)
  put_slot(lane, token, slot, lane.lease)
  lane.handed[#lane.handed + 1] = {token, slot.call, slot.state, redis.call('HGET', lane.calls, slot.call)}
end

-- Give the call a slot under a new ticket, for the caller to publish.
local function send_call(lane, call, redeliveries)
  local ticket = issue_ticket(lane, next_fence(lane.calls, lane.micros))
  hand_to_caller(lane, ticket, {call = call, state = 'sending', since = lane.now, redeliveries = redeliveries})
end

-- A newer call has taken this one's place. It gets a slot aside, so that it is recorded even if the caller dies.
-- `state` is 'stopped' if its body had begun, and so may have left a result, and otherwise 'replaced'. Return the token.
local function retire(lane, call, state)
  local token = 'old-' .. next_fence(lane.calls, lane.micros)
  step_aside(lane, token)
  hand_to_caller(lane, token, {call = call, state = state, since = lane.now})
  return token
end

-- Send a slot's retry, which is a new message, or else redeliver the message that it has.
local function send_again(lane, slot)
  if slot.replaced then return retire(lane, slot.call, 'stopped') end
  send_call(lane, slot.call, not slot.retry and (slot.redeliveries or 0) + 1 or nil)
end

-- Move the slot from its ticket to a worker's token, unless it is there already. Return it, if either has it.
local function redeem(lane, ticket, token, host)
  local slot = get_slot(lane, token)
  if slot then return slot end
  slot = get_slot(lane, ticket)
  if not slot or (slot.state ~= 'sending' and slot.state ~= 'queued') then return nil end
  remove_slot(lane, ticket)
  slot = {call = slot.call, state = 'held', since = slot.since, redeliveries = slot.redeliveries, host = host}
  put_slot(lane, token, slot, lane.lease)
  return slot
end

local function why_missing(lane, ticket)
  return is_forgotten(lane, ticket) and 'forgotten' or 'stale'
end

local function read_limit(lane)
  return tonumber(redis.call('HGET', lane.calls, 'limit')) or 1
end

-- A pause must outlast the lane's calls, so it is a field of the shard's one permanent key.
local function paused_mark(lane)
  return 'paused:' .. lane.name
end

local function is_paused(lane)
  return redis.call('HEXISTS', lane.tickets, paused_mark(lane)) == 1
end

-- `calls` has this field for a cancelled call whose entry is still in the list, and counts those as 'cancelled'.
local function cancelled_mark(call)
  return 'cancelled:' .. call
end

-- Return whether a call that has just left the list was cancelled.
local function unmark(lane, call)
  if redis.call('HDEL', lane.calls, cancelled_mark(call)) == 0 then return false end
  if redis.call('HINCRBY', lane.calls, 'cancelled', -1) <= 0 then redis.call('HDEL', lane.calls, 'cancelled') end
  return true
end

-- Return whether so many copies of the slot's message have vanished that the lane sends no more.
local function has_given_up(slot)
  return (slot.vanished or 0) >= 4
end

-- Return the state that operators see.
local function shown_state(slot)
  return slot.asleep and 'asleep' or has_given_up(slot) and 'undelivered' or slot.state
end

-- Give the free slots to waiting calls. A limit raised by more than 100 is reached over several steps.
-- After skipping 1,000 cancelled calls it sends the next one's stub, so that the lane goes on in another script.
local function fill_slots(lane)
  local used, settings = redis.call('HLEN', lane.slots), redis.call('HMGET', lane.calls, 'limit', 'cancelled', 'aside')
  local last, skipped = math.min((tonumber(settings[1]) or 1) + (settings[3] or 0), used + 100), 0
  if used < last and is_paused(lane) then last = 0 end
  while used < last do
    local entry = redis.call('LPOP', lane.waiting)
    if not entry then break end
    local call = string.match(entry, ':(.*)')
    if settings[2] and unmark(lane, call) and skipped < 1000 then
      redis.call('HDEL', lane.calls, call)
      skipped = skipped + 1
    else
      send_call(lane, call)
      used = used + 1
    end
  end
  if used == 0 and redis.call('EXISTS', lane.waiting) == 0 then
    redis.call('DEL', lane.calls)
    redis.call('HDEL', lane.ids, lane_field(lane))
  end
end
