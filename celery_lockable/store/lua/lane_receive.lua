-- A worker redeems a ticket, which makes every other copy of the message stale.
-- ARGV: ..., ticket, token, host   Result: 0 if the ticket is stale
--include lane_shared
if get(ARGV[4]) then return 1 end
local slot = get(ARGV[3])
if not slot or (slot.state ~= 'sending' and slot.state ~= 'queued') then return 0 end
remove(ARGV[3])
put(ARGV[4], {call = slot.call, state = 'held', since = slot.since, host = ARGV[5]}, lease)
return 1
