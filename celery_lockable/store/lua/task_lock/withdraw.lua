-- The call will never reach a worker: remove its claim.
-- KEYS: leases, records   ARGV: ticket   Result: 1 if a duplicate was handed its id while it was being sent
--include task_lock
local claim = claims[ARGV[1]]
remove(ARGV[1])
expire()
return claim and claim.seen and 1 or 0
