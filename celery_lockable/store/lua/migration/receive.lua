-- An old message has reached a worker of this `broker`, with the `ticket` that its lane gave it.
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
