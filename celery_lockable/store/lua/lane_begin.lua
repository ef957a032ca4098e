-- The body starts now. `rerun` is 1 if it should run again after a death.
-- ARGV: ..., token, rerun   Result: a fence, or nothing if the slot has been recovered
--include lane_shared
local slot = get(ARGV[3])
if not slot then return false end
slot.state, slot.rerun = 'running', ARGV[4] == '1'
put(ARGV[3], slot, lease)
return next_fence(calls)
