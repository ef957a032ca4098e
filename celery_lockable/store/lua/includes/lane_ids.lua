-- A shard's `ids` hash leads from a task id to its call. Both kinds of field are digests, to keep it small:
--   a task id's     "<ms when parked>:<call>:<its lane's field>"
--   a lane's        the lane's name
local function id_field(task_id)
  return string.sub(redis.sha1hex(task_id), 1, 22)
end

local function lane_field(lane)
  return string.sub(redis.sha1hex(lane.name), 1, 14)
end

local function remember_id(lane, task_id, entry, field)
  field = field or lane_field(lane)
  redis.call('HSET', lane.ids, id_field(task_id), entry .. ':' .. field, field, lane.name)
end

-- A later call may have the same id, and then keeps it.
local function forget_id(lane, task_id, call)
  local field = id_field(task_id)
  if string.find(redis.call('HGET', lane.ids, field) or '', ':' .. call .. ':', 1, true) then
    redis.call('HDEL', lane.ids, field)
  end
end
