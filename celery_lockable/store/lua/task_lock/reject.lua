-- Reject a call if the lock is held, without taking it if it is not. Returns what task_lock/admit does.
--include task_admission
local leases, records = unpack(KEYS)

local lock = open_task_lock(leases, records)
local holder = find_holder(lock, true)
return holder and reject(lock, holder) or false
