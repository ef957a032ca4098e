-- Returns the message in a slot, or nil.
--include lane
local lane, token = open_lane(KEYS, ARGV), ARGV[3]

local slot = get_slot(lane, token)
return slot and redis.call('HGET', lane.calls, slot.call)
