-- The call will never reach a worker: remove its claim.
-- Returns 1 if a duplicate was given its id while it was being sent, else 0.
--include task_lock
local leases, records = unpack(KEYS)
local ticket = ARGV[1]

local lock = open_task_lock(leases, records)
local claim = lock.claims[ticket]
remove_lease(lock, ticket)
close_lease_set(lock)
return claim and claim.seen and 1 or 0
