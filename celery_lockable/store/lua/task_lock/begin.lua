-- Ask to start the body now.
-- KEYS: leases, records   ARGV: token, ms   Result: a fence, or 'lost', 'completed' or 'wait'
--include task_lock
even_if_full(leases)
local mine = claims[ARGV[1]]
if not mine then return 'lost' end
if mine.state == 'completed' then return 'completed' end

for token, other in pairs(claims) do
  if token ~= ARGV[1] then
    local twin = other.ticket == mine.ticket and (other.state == 'running' or other.state == 'finishing')
    local rival = other.state == 'running' and other.mode == 'finished' and mine.mode == 'finished'
    if twin or rival then return 'wait' end
  end
end

mine.state = 'running'
put(ARGV[1], mine, now + ARGV[2])
if mine.mode == 'started' then stop_locking(mine.ticket) end
local fence = next_fence(records)
expire()
return fence
