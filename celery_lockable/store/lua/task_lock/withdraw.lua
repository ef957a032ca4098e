-- The call will never reach a worker: remove its claim.
-- Returns 1 if a duplicate was given its id while it was being sent, else 0.
--include call_index
--include task_lock
local leases, records, index, unconfirmed = unpack(KEYS)
local ticket, index_entry = unpack(ARGV)

local lock = open_task_lock(leases, records)
local claim = lock.claims[ticket]
remove_lease(lock, ticket)
redis.call('DEL', unconfirmed)
close_lease_set(lock)
if is_indexed(lock, index, index_entry) then redis.call('DEL', index) end
return claim and claim.seen and 1 or 0
