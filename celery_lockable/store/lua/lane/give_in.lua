-- A body has stopped, as its lease seemed lost. If it was replaced, the slot's end will now record that.
-- Returns 1 if it was replaced.
--include lane
local lane, token = open_lane(KEYS, ARGV), ARGV[3]

even_if_full(lane.due)
local slot = get_slot(lane, token)
if not (slot and slot.replaced) then return 0 end
slot.retry = true
put_slot(lane, token, slot)
return 1
