-- Measure some lanes of one shard, given the `waiting` and `calls` keys of each.
-- Returns, for each, {its length, the ms that its first call has waited}.
--include clock
local keys = KEYS

local found, now = {}, read_clock()
for i = 2, #keys, 2 do
  local first, cancelled = redis.call('LINDEX', keys[i - 1], 0), redis.call('HGET', keys[i], 'cancelled') or 0
  local waited = first and now - tonumber(string.match(first, '^%d+')) or 0
  found[i / 2] = {math.max(redis.call('LLEN', keys[i - 1]) - cancelled, 0), waited}
end
return found
