-- Take back a `begin`, as another limit keeps the body from starting. `relock` is for a "started" lock. Returns nil.
--include task_lock
local leases, records = unpack(KEYS)
local token, relock = ARGV[1], ARGV[2] == '1'

local lock = open_task_lock(leases, records)
even_if_full(leases)
local mine = lock.claims[token]
if not mine or mine.state ~= 'running' then return end
mine.state, mine.locks = 'held', mine.locks or relock
put_lease(lock, token, mine)
