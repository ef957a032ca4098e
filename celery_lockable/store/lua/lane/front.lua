-- What a lane's waiting calls wait for: its oldest slot, of the first hundred or so.
-- ARGV: ...   Result: the slots in use and the limit[, that slot's state, host and the first line of its message]
--include lane
local page, oldest = redis.call('HSCAN', slots, 0, 'COUNT', 100)[2]
for i = 2, #page, 2 do
  local slot = cjson.decode(page[i])
  if not oldest or slot.since < oldest.since then oldest = slot end
end
local used, limit = redis.call('HLEN', slots), tonumber(redis.call('HGET', calls, 'limit')) or 1
local message = oldest and redis.call('HGET', calls, oldest.call)
if not message then return {used, limit} end
return {used, limit, oldest.state, oldest.host or '', string.match(message, '^[^\n]*')}
