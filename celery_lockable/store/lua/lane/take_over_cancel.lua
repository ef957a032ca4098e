-- Take over recording a cancelled call, if its mark is overdue. Returns the call's message, or nil.
--include lane_cancels
local lane, purged, receipt = open_lane(KEYS, ARGV), KEYS[8], KEYS[9]
local call, request = unpack(ARGV, 3)

even_if_full(lane.due)
if is_live(lane.due, cancel_mark(lane, call), lane.now) then return false end
local message = redis.call('HGET', purged, member(lane, call))
if message then claim_cancel(lane, call, receipt, request) else redis.call('ZREM', lane.due, cancel_mark(lane, call)) end
return message
