-- What a sleeping call waited for has happened. Returns a list of its slot to send, which is empty if it is awake.
--include lane
local lane, ticket = open_lane(KEYS, ARGV), ARGV[3]

even_if_full(lane.due)
local slot = get_slot(lane, ticket)
if slot and slot.asleep and slot.state == 'sending' then  -- version 0.1's recovery leaves `asleep` set
  slot.asleep = nil
  hand_to_caller(lane, ticket, slot)
end
return lane.handed
