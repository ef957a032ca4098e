-- Keep a retry's message in the slot. It is sent when the running attempt ends, so the two never overlap.
-- A caller that gets no reply publishes the retry as well, and the mark keeps that copy from joining.
-- KEYS: ..., mark   ARGV: ..., token, message, mark's ms   Result: 0 if the lane does not have the retry
--include lane
even_if_full(due)
if redis.call('EXISTS', KEYS[7]) == 1 then return 1 end
local slot = get(ARGV[3])
if not slot then return 0 end
slot.retry = true
put(ARGV[3], slot)
redis.call('HSET', calls, slot.call, ARGV[4])
redis.call('SET', KEYS[7], slot.call, 'PX', ARGV[5])
return 1
