-- A limit tells the call in this slot to wait. The call keeps its slot, under a new ticket, but no worker holds it. It
-- is sent again by lane/wake, or when the slot lapses in `ms`. `message`, if given, replaces the stored one.
-- Returns the new ticket, or nil if the slot is gone.
--include lane
local lane = open_lane(KEYS, ARGV)
local ticket, token, ms, message = unpack(ARGV, 3)

even_if_full(lane.due)
local slot = redeem(lane, ticket, token, '')
if not slot then return false end
remove_slot(lane, token)
if message ~= '' then redis.call('HSET', lane.calls, slot.call, message) end
local new_ticket = issue_ticket(lane, next_fence(lane.calls, lane.micros))
put_slot(lane, new_ticket, {call = slot.call, state = 'sending', asleep = true, since = slot.since,
  redeliveries = slot.redeliveries}, ms)
return new_ticket
