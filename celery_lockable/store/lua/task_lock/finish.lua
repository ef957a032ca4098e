-- The body has ended: free the lock. The claim stays until the result is stored, in case the worker dies first.
-- Returns nil.
--include task_lock
local leases, records = unpack(KEYS)
local token = ARGV[1]

local lock = open_task_lock(leases, records)
even_if_full(leases)
local mine = lock.claims[token]
if not mine then return end
mine.state = 'finishing'
put_lease(lock, token, mine)
stop_locking(lock, mine.ticket)
