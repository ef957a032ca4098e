-- Ask to start the body now. Returns a fence, or why not: 'lost', 'completed', 'cancelled',
-- 'busy' (another call runs) or 'wait' (another delivery or attempt of this call runs).
--include task_lock
local leases, records = unpack(KEYS)
local token, lease_ms = unpack(ARGV)

local lock = open_task_lock(leases, records)
even_if_full(leases)
local mine = lock.claims[token]
if not mine then return 'lost' end
if mine.state == 'completed' then return mine.cancelled and 'cancelled' or 'completed' end

for other_token, other in pairs(lock.claims) do
  if other_token ~= token then
    local duplicate_delivery = other.ticket == mine.ticket and has_begun(other)
    local other_run = other.state == 'running' and other.mode == 'finished' and mine.mode == 'finished'
    if duplicate_delivery or other_run then return other.id == mine.id and 'wait' or 'busy' end
  end
end

mine.state = 'running'
put_lease(lock, token, mine, lock.now + lease_ms)
if mine.mode == 'started' then stop_locking(lock, mine.ticket) end
local fence = next_fence(records, lock.micros)
set_expiry(lock)
return fence
