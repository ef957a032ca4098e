-- Returns those of the task ids that have a call in the scheduler.
--include scheduler_records
local task_ids = args.task_ids

local known = {}
for _, task_id in ipairs(task_ids) do
  if redis.call('HEXISTS', base .. 'ids', task_id) == 1 then known[#known + 1] = task_id end
end
return known
