-- Let go of a slot: to the same call if it is to run again, else to the next. `ticket` may be ''.
-- Returns the slots to send, or 'forgotten'.
--include lane
local lane = open_lane(KEYS, ARGV)
local token, again, ticket, task_id = ARGV[3], ARGV[4] == '1', ARGV[5], ARGV[6]

even_if_full(lane.due)
local slot = get_slot(lane, token)
if not slot then return is_forgotten(lane, ticket) and 'forgotten' or {} end
remove_slot(lane, token)
if slot.retry or again then
  send_again(lane, slot)
else
  redis.call('HDEL', lane.calls, slot.call)
  forget_id(lane, task_id, slot.call)
end
fill_slots(lane)
return lane.handed
