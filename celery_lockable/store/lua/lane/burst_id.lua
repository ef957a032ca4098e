-- Returns the task id of the burst that is under way, or nil.
--include burst
local lane = open_lane(KEYS, ARGV)

local _, slot = find_burst(lane)
return slot and slot.id or false
