-- KEYS: the waiting lists of some lanes of one shard   Result: of each, its length and the ms that its first has waited
--include clock
local found = {}
for i, waiting in ipairs(KEYS) do
  local first = redis.call('LINDEX', waiting, 0)
  found[i] = {redis.call('LLEN', waiting), first and now - tonumber(string.match(first, '^%d+')) or 0}
end
return found
