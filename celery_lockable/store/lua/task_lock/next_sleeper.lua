-- The worker has woken the sleeper that task_lock/end named. Returns the next one, or nil.
local sleepers = KEYS[1]

return redis.call('ZPOPMIN', sleepers)[1]
