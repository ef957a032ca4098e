-- Find what a lane's waiting calls wait for: its oldest slot, of the first hundred or so.
-- Returns {the slots in use, the limit, 1 if it is paused[, that slot's state, its host, the first line of its message]}.
--include lane
local lane = open_lane(KEYS, ARGV)

local page, oldest = redis.call('HSCAN', lane.slots, 0, 'COUNT', 100)[2], nil
for i = 2, #page, 2 do
  local slot = cjson.decode(page[i])
  if not oldest or slot.since < oldest.since then oldest = slot end
end
local used, limit, paused = redis.call('HLEN', lane.slots), read_limit(lane), is_paused(lane) and 1 or 0
local message = oldest and redis.call('HGET', lane.calls, oldest.call)
if not message then return {used, limit, paused} end
return {used, limit, paused, shown_state(oldest), oldest.host or '', string.match(message, '^[^\n]*')}
