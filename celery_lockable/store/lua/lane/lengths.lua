-- Measure some lanes of one shard. Returns, for each, {its length, the ms that its first call has waited}.
--include clock
local waiting_lists = KEYS

local found, now = {}, read_clock()
for i, waiting in ipairs(waiting_lists) do
  local first = redis.call('LINDEX', waiting, 0)
  found[i] = {redis.call('LLEN', waiting), first and now - tonumber(string.match(first, '^%d+')) or 0}
end
return found
