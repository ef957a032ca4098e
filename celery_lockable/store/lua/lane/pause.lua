-- Pause or resume a lane. Resuming also sends again each call that the lane had given up sending.
-- Returns {1 if that changed anything, the slots to send}.
--include lane
local lane, pause = open_lane(KEYS, ARGV), ARGV[3] == '1'

even_if_full(lane.due)
if pause then return {redis.call('HSET', lane.tickets, paused_mark(lane), 1), {}} end
local changed = redis.call('HDEL', lane.tickets, paused_mark(lane))
local slots = redis.call('HGETALL', lane.slots)
for i = 2, #slots, 2 do
  local slot = string.find(slots[i], '"vanished"', 1, true) and cjson.decode(slots[i])
  if slot and has_given_up(slot) then
    slot.state, slot.vanished, slot.copies, changed = 'sending', nil, nil, 1
    hand_to_caller(lane, slots[i - 1], slot)
  end
end
fill_slots(lane)
return {changed, lane.handed}
