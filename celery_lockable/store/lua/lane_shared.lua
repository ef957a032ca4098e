-- Shared: one lane. Its slots are leases in the shard's `due` set, which never expires, so a lapse is found.
-- A slot has its `call` and a `state`:
--   sending, queued              under a ticket, which the published message carries
--   held, running, finishing     under the token of the worker that redeemed the ticket
-- KEYS: due, sent, slots, waiting, calls   ARGV: lane, lease in ms, ...
--include clock
local due, sent, slots, waiting, calls = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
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

local function send(call)
  hand(next_fence(calls), {call = call, state = 'sending', since = now})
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
