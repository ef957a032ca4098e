-- A cancelled call stays in the shard's `purged` hash until it is recorded as revoked. Its lane may empty meanwhile.
--include lane

-- `due` has this member, so that a worker records the call if whoever cancelled it fails to.
local function cancel_mark(lane, call)
  return 'cancel-' .. member(lane, call)
end

-- `ids` has the lane's name once more under this field, as the lane's own field goes with its last call.
local function cancel_field(lane, call)
  return lane_field({name = member(lane, call)})
end

-- `request` has a lease in which to record the call.
local function claim_cancel(lane, call, receipt, request)
  redis.call('SET', receipt, request, 'PX', lane.lease)
  redis.call('ZADD', lane.due, digits(lane.now + lane.lease), cancel_mark(lane, call))
end
