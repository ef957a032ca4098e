-- The body has ended: free the lock. The claim stays until the result is stored, in case the worker dies first.
-- KEYS: leases, records   ARGV: token
--include task_lock
even_if_full(leases)
local mine = claims[ARGV[1]]
if mine then
  mine.state = 'finishing'
  put(ARGV[1], mine)
  stop_locking(mine.ticket)
end
