-- A purged or cancelled call has been recorded as revoked, so forget it. Returns nil.
--include lane
local lane, purged, receipt = open_lane(KEYS, ARGV), KEYS[8], KEYS[9]
local call, task_id = unpack(ARGV, 3)

redis.call('HDEL', purged, member(lane, call))
redis.call('DEL', receipt)
forget_id(lane, task_id, call)
