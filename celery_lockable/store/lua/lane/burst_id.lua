-- Returns the task id of the burst of `task` that is under way, or nil.
--include burst
local lane, task = open_lane(KEYS, ARGV), ARGV[3]

local _, slot = find_burst(lane, task)
return slot and slot.id or false
