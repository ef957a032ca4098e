-- A purged or cancelled call has been recorded as revoked, so forget it. If that failed, leave it to a later request or a worker.
-- Returns nil.
--include lane_cancels
local lane, purged, receipt = open_lane(KEYS, ARGV), KEYS[8], KEYS[9]
local call, task_id, is_recorded = ARGV[3], ARGV[4], ARGV[5] == '1'

redis.call('DEL', receipt)
if not is_recorded then return end
redis.call('HDEL', purged, member(lane, call))
redis.call('ZREM', lane.due, cancel_mark(lane, call))
redis.call('HDEL', lane.ids, cancel_field(lane, call))
forget_id(lane, task_id, call)
if redis.call('EXISTS', lane.calls) == 0 then redis.call('HDEL', lane.ids, lane_field(lane)) end
