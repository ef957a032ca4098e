-- Returns the task id of the burst that `task` has open under `name`, or nil.
--include scheduler_records
local name, task = args.key, args.task

local call = open('calls', open_lane(name).bursts[task] or '')
return call and call.task_id or false
