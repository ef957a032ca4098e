-- A caller takes the lock, unless it is held.
-- Returns nil if it is admitted, else {the holder's id, ms left, task, ticket[, ms until its result expires]}.
--include task_admission
local leases, records = unpack(KEYS)
local call = read_call(ARGV)

return admit(open_task_lock(leases, records), call)
