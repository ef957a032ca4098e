-- The body starts now. `rerun` is 1 if it should run again after a death.
-- The ticket is redeemed a second time if a failover has undone the first.
-- ARGV: ..., ticket, token, host, rerun   Result: a fence, or 'stale' or 'forgotten'
--include lane
even_if_full(due)
local slot = get(ARGV[4]) or redeem(ARGV[3], ARGV[4], ARGV[5])
if not slot then return why_missing(ARGV[3]) end
slot.state, slot.rerun = 'running', ARGV[6] == '1'
put(ARGV[4], slot, lease)
return next_fence(calls)
