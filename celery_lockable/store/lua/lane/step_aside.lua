-- The slot under `token` no longer counts towards its lane's limit. Returns the slots to send.
--include lane
local lane, token = open_lane(KEYS, ARGV), ARGV[3]

even_if_full(lane.due)
if redis.call('HEXISTS', lane.slots, token) == 0 then return {} end
step_aside(lane, token)
fill_slots(lane)
return lane.handed
