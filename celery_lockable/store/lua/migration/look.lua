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
