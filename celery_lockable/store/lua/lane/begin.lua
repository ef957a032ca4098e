-- The body starts now. `rerun` says whether it should run again after a death.
-- It redeems the ticket again if a failover has undone lane/receive. Returns a fence, or 'stale' or 'forgotten'.
--include lane
local lane = open_lane(KEYS, ARGV)
local ticket, token, host, rerun = ARGV[3], ARGV[4], ARGV[5], ARGV[6] == '1'

even_if_full(lane.due)
local slot = redeem(lane, ticket, token, host)
if not slot then return why_missing(lane, ticket) end
slot.state, slot.rerun = 'running', rerun
put_slot(lane, token, slot, lane.lease)
return next_fence(lane.calls, lane.micros)
