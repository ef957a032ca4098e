-- Note that the result of a period's holder expires in `ms`, so that a later duplicate does not wait for it.
-- Returns nil.
--include task_lock
local leases, records = unpack(KEYS)
local holder_id, ms = unpack(ARGV)

local lock = open_task_lock(leases, records)
even_if_full(leases)
for token, claim in pairs(lock.claims) do
  if claim.id == holder_id and claim.mode == 'period' then
    claim.result_expires = lock.now + ms
    put_lease(lock, token, claim)
  end
end
