-- Look a task id up in one shard. Returns {its lane, its call, when it was parked}, or nil. The call may have left.
--include lane_ids
local ids, task_id = KEYS[1], ARGV[1]

local parked_ms, call, field = string.match(redis.call('HGET', ids, id_field(task_id)) or '', '^(%d+):(.*):(%w+)$')
local name = field and redis.call('HGET', ids, field)
return name and {name, call, parked_ms} or false
