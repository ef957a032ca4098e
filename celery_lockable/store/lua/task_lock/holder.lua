-- Look at the lock. Returns nil if it is free, else as JSON [the holder's id, ms left].
--include task_lock
local leases, records = unpack(KEYS)

local lock = open_task_lock(leases, records)
local token = find_holder(lock)
return token and cjson.encode({lock.claims[token].id, lock.deadlines[token] - lock.now}) or false
