-- A call was revoked too late to be cancelled. A new call must not be given its id, as it may never have a result.
-- Its claim stays until its body has stopped, so the new call of a "finished" lock still waits for that. Returns nil.
--include task_lock
local leases, records = unpack(KEYS)
local task_id = ARGV[1]

local lock = open_task_lock(leases, records)
even_if_full(leases)
for token, claim in pairs(lock.claims) do
  if claim.id == task_id and claim.state == 'period' then
    remove_lease(lock, token)
  elseif claim.id == task_id then
    claim.revoked = true
    put_lease(lock, token, claim)
  end
end
close_lease_set(lock)
