-- Take back a `begin`, as another limit keeps the body from starting. `relock` is 1 for a "started" lock.
-- KEYS: leases, records   ARGV: token, relock
--include task_lock
even_if_full(leases)
local mine = claims[ARGV[1]]
if mine and mine.state == 'running' then
  mine.state, mine.locks = 'held', mine.locks or ARGV[2] == '1'
  put(ARGV[1], mine)
end
