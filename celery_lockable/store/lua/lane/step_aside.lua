-- The slot under `token` no longer counts towards its lane's limit. Returns the slots to send.
--include lane
local lane, token = open_lane(KEYS, ARGV), ARGV[3]

even_if_full(lane.due)
if redis.call('HEXISTS', lane.slots, token) == 0 then return {} end
if redis.call('HSET', lane.calls, aside_mark(token), 1) == 1 then redis.call('HINCRBY', lane.calls, 'aside', 1) end
fill_slots(lane)
return lane.handed
