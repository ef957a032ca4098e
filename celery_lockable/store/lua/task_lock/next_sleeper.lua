-- The sleeper that task_lock/end named was awake already. Returns the next one, or nil.
local sleepers = KEYS[1]

return redis.call('ZPOPMIN', sleepers)[1]
