-- Keep a retry's message in the slot. It is sent when the running attempt ends, so the two never overlap.
-- A caller that gets no reply publishes the retry as well, and `dedup_key` keeps that copy from joining.
-- Returns 1 if the lane has the retry, else 0.
--include lane
local lane, dedup_key = open_lane(KEYS, ARGV), KEYS[8]
local token, message, dedup_ms = unpack(ARGV, 3)

even_if_full(lane.due)
if redis.call('EXISTS', dedup_key) == 1 then return 1 end
local slot = get_slot(lane, token)
if not slot then return 0 end
slot.retry = true
put_slot(lane, token, slot)
redis.call('HSET', lane.calls, slot.call, message)
redis.call('SET', dedup_key, slot.call, 'PX', dedup_ms)
return 1
