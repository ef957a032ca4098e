-- A worker redeems a ticket, which makes every other copy of the message stale.
-- Returns the slot's redeliveries so far, or 'stale' or 'forgotten'.
--include lane
local lane = open_lane(KEYS, ARGV)
local ticket, token, host = unpack(ARGV, 3)

even_if_full(lane.due)
local slot = redeem(lane, ticket, token, host)
return slot and (slot.redeliveries or 0) or why_missing(lane, ticket)
