-- Returns those of the task ids that one shard has an entry for.
--include lane_ids
local ids, task_ids = KEYS[1], ARGV

local known = {}
for _, task_id in ipairs(task_ids) do
  if redis.call('HEXISTS', ids, id_field(task_id)) == 1 then known[#known + 1] = task_id end
end
return known
