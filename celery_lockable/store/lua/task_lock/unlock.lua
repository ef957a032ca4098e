-- Let new calls in. A worker's claim stays, so that a "finished" run is not overlapped.
-- Returns 1 if the lock was held, else 0.
--include task_lock
local leases, records = unpack(KEYS)

local lock = open_task_lock(leases, records)
even_if_full(leases)
local held = find_holder(lock)
for token, claim in pairs(lock.claims) do
  if not is_with_worker(claim) then
    remove_lease(lock, token)
  else
    claim.locks = false
    put_lease(lock, token, claim)
  end
end
close_lease_set(lock)
return held and 1 or 0
