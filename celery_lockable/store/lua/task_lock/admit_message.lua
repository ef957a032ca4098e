-- A worker takes the lock for a message whose sender did not. The key `accepted` remembers that, so that another
-- delivery of the message is not taken for a duplicate call. It holds the latest delivery's name, or 'done'.
-- Returns what task_lock/admit does, or 'accepted' if an earlier delivery was, or 'completed' if that has also ended.
--include task_admission
local leases, records, accepted = unpack(KEYS)
local call = read_call(ARGV)
local delivery, redelivered, remember_ms = ARGV[6], ARGV[7] == '1', ARGV[8]

local lock = open_task_lock(leases, records)
even_if_full(leases)
local earlier = redis.call('GET', accepted)
if earlier == 'done' and redelivered then return 'completed' end

local was_accepted
if earlier then
  was_accepted = earlier ~= 'done' and not own_claim(lock, call) and (redelivered or find_obstacle(lock, call))
else
  -- A worker of version 0.1 leaves only its claim.
  for _, claim in pairs(lock.claims) do
    was_accepted = was_accepted or (redelivered and claim.ticket == call.ticket)
  end
end

local obstacle = not was_accepted and find_obstacle(lock, call)
if obstacle then return reject(lock, obstacle) end
if not was_accepted then add_claim(lock, call) end
redis.call('SET', accepted, delivery, 'PX', remember_ms)
return was_accepted and 'accepted'
