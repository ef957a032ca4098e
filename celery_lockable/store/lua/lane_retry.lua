-- Keep a retry's message in the slot. It is sent when the running attempt ends, so the two never overlap.
-- ARGV: ..., token, message   Result: 0 if the slot is no longer this token's
--include lane_shared
local slot = get(ARGV[3])
if not slot then return 0 end
slot.retry = true
put(ARGV[3], slot)
redis.call('HSET', calls, slot.call, ARGV[4])
return 1
