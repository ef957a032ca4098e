-- A caller takes the lock, unless it is held. Given a broker's list and an entry, it also publishes the call.
-- Returns nil if it is admitted, else as JSON [the holder's id, ms left, task, ticket, mode, state, since(, ms
-- until its result expires)].
--include call_index
--include task_admission
local leases, records, index, queue = unpack(KEYS)
local call, index_entry, entry = read_call(ARGV), ARGV[6], ARGV[7]

local lock = open_task_lock(leases, records)
if queue then
  for _, claim in pairs(lock.claims) do
    if claim.ticket == call.ticket then return false end  -- the first reply was lost, and the call is on its way
  end
end
local obstacle = find_obstacle(lock, call)
if obstacle then return reject(lock, obstacle) end
if queue then redis.call('LPUSH', queue, entry) end
add_claim(lock, call)
index_call(lock, index, index_entry, call.ms)
return false
