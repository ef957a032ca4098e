-- Take a call that has not begun out of its lane. Its message waits in `purged` until the caller has recorded it.
-- Deep in a long list, removing its entry would take too long. The entry then stays, with a mark that makes the lane
-- skip it. Version 0.1 knows no marks, so the message is replaced with `stub`, which does nothing.
-- `receipt` names the request that is recording it. Without one, a later request takes that over.
-- Returns {the call's message, the slots to send}, or 'refused', or nil if the call has left the lane.
--include lane_cancels
--include lane_search
local lane, purged, receipt = open_lane(KEYS, ARGV), KEYS[8], KEYS[9]
local call, parked_ms, task_id, stub, request = unpack(ARGV, 3)

even_if_full(lane.due)
local unrecorded = redis.call('HGET', purged, member(lane, call))
if unrecorded then
  if (redis.call('GET', receipt) or request) ~= request then return 'refused' end
  claim_cancel(lane, call, receipt, request)
  return {unrecorded, {}}
end
local message = redis.call('HGET', lane.calls, call)
if not message or is_cancelled(lane, call) then return false end

local index, token, slot = index_of(lane, parked_ms, call), nil, nil
if not index then token, slot = slot_of(lane, call) end
if slot and (slot.state == 'running' or slot.state == 'finishing' or is_retired(token)) then return 'refused' end

local from_the_end = index and redis.call('LLEN', lane.waiting) - index
if slot then
  remove_slot(lane, token)
  redis.call('HDEL', lane.calls, call)
elseif index and math.min(index, from_the_end) <= 10000 then
  redis.call('LREM', lane.waiting, index < from_the_end and 1 or -1, parked_ms .. ':' .. call)
  redis.call('HDEL', lane.calls, call)
else
  redis.call('HSET', lane.calls, call, stub, cancelled_mark(call), 1)
  redis.call('HINCRBY', lane.calls, 'cancelled', 1)
end
redis.call('HSET', purged, member(lane, call), message)
claim_cancel(lane, call, receipt, request)
fill_slots(lane)
remember_id(lane, task_id, parked_ms .. ':' .. call, cancel_field(lane, call))
return {message, lane.handed}
