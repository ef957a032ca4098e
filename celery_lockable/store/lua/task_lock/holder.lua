-- KEYS: leases, records   Result: nothing if the lock is free, else the holder's id and its ms left
--include task_lock
local token = holder()
return token and {claims[token].id, deadlines[token] - now} or false
