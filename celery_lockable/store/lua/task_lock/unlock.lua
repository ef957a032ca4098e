-- Let new calls in. A worker's claim stays, so that a "finished" run is not overlapped, unless `force` is 1.
-- KEYS: leases, records   ARGV: force   Result: 1 if the lock was held
--include task_lock
even_if_full(leases)
local held = holder()
for token, claim in pairs(claims) do
  if ARGV[1] == '1' or not with_worker(claim) then
    remove(token)
  else
    claim.locks = false
    put(token, claim)
  end
end
expire()
return held and 1 or 0
