-- A call that still sleeps under `ticket` now sleeps for `ms`, as something else will wake it in time. Returns nil.
--include lane
local lane, ticket, ms = open_lane(KEYS, ARGV), ARGV[3], ARGV[4]

even_if_full(lane.due)
local slot = get_slot(lane, ticket)
if slot and slot.asleep and slot.state == 'sending' then put_slot(lane, ticket, slot, ms) end
