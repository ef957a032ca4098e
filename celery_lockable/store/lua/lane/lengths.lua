-- Measure some lanes of one shard, given the `waiting` and `calls` keys of each.
-- Returns, as JSON, for each lane [its length, the ms that its first call has waited].
--include clock
local keys = KEYS

local found, now = {}, read_clock()
for i = 2, #keys, 2 do
  local length, waited = redis.call('LLEN', keys[i - 1]), 0
  if length > 0 then
    length = length - (redis.call('HGET', keys[i], 'cancelled') or 0)
    waited = now - tonumber(string.match(redis.call('LINDEX', keys[i - 1], 0), '^%d+'))
  end
  found[i / 2] = {math.max(length, 0), math.max(waited, 0)}
end
return cjson.encode(found)
