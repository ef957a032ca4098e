-- Shared: one lane. Its slots are leases in the shard's `due` set, which never expires, so a lapse is found.
-- A slot has its `call` and a `state`:
--   sending, queued              under a ticket, which the published message carries
--   held, running, finishing     under the token of the worker that redeemed the ticket
-- KEYS: due, sent, slots, waiting, calls, tickets   ARGV: lane, lease in ms, ...
--include clock
--include even_if_full
--include lane_tickets
local due, sent, slots, waiting, calls, tickets = unpack(KEYS)
local lane, lease = ARGV[1], tonumber(ARGV[2])

-- What the caller must now act on: {token, call, state, message} of each slot.
local handed = {}

local function member(token)
  return token .. ':' .. lane
end

local function get(token)
  local slot = redis.call('HGET', slots, token)
  return slot and cjson.decode(slot)
end

local function put(token, slot, ms)
  redis.call('HSET', slots, token, cjson.encode(slot))
  if ms then redis.call('ZADD', due, digits(now + ms), member(token)) end
end

local function remove(token)
  redis.call('HDEL', slots, token)
  redis.call('ZREM', due, member(token))
  redis.call('ZREM', sent, member(token))
end

local function hand(token, slot)
  put(token, slot, lease)
  handed[#handed + 1] = {token, slot.call, slot.state, redis.call('HGET', calls, slot.call)}
end

local function send(call, redeliveries)
  local ticket = issue_ticket(tickets, next_fence(calls))
  hand(ticket, {call = call, state = 'sending', since = now, redeliveries = redeliveries})
end

-- Send a slot's retry, which is a new message, or else redeliver the message that it has.
local function send_again(slot)
  send(slot.call, not slot.retry and (slot.redeliveries or 0) + 1 or nil)
end

-- Move the slot from its ticket to a worker's token. Return it, unless the ticket is no good.
local function redeem(ticket, token, host)
  local slot = get(ticket)
  if not slot or (slot.state ~= 'sending' and slot.state ~= 'queued') then return nil end
  remove(ticket)
  slot = {call = slot.call, state = 'held', since = slot.since, redeliveries = slot.redeliveries, host = host}
  put(token, slot, lease)
  return slot
end

local function why_missing(ticket)
  return is_forgotten(tickets, ticket) and 'forgotten' or 'stale'
end

-- Admit waiting calls. A limit raised by more than 100 is reached over several steps.
local function fill()
  local used = redis.call('HLEN', slots)
  for _ = 1, math.min((tonumber(redis.call('HGET', calls, 'limit')) or 1) - used, 100) do
    local entry = redis.call('LPOP', waiting)
    if not entry then break end
    send(string.match(entry, ':(.*)'))
    used = used + 1
  end
  if used == 0 then redis.call('DEL', calls) end
end
