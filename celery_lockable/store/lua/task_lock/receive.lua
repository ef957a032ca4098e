-- A worker takes over an admitted call, whoever else holds the lock by now.
-- `first_delivery` says that the message cannot be a copy, so all else under its ticket is an earlier call's.
-- Returns 0 if another delivery has completed this attempt, else 1.
--include task_lock
local leases, records, done = unpack(KEYS)
local ticket, token, id, task, mode, host, lease_ms = unpack(ARGV)
local locks, first_delivery = ARGV[8] == '1', ARGV[9] == '1'

local lock = open_task_lock(leases, records)
even_if_full(leases)
if first_delivery then
  redis.call('DEL', done)
  for other_token, earlier in pairs(lock.claims) do
    if earlier.ticket == ticket and other_token ~= token and is_with_worker(earlier) then
      earlier.ticket = other_token
      put_lease(lock, other_token, earlier)
    end
  end
end
local copy = lock.claims[parked_copy(ticket)]
local completed = redis.call('EXISTS', done) == 1 or (copy and copy.state == 'completed' and copy.ticket == ticket)

if copy then
  remove_lease(lock, parked_copy(ticket))
  lock.claims[parked_copy(ticket)] = nil
end
if lock.claims[ticket] then remove_lease(lock, ticket) end
if not completed then
  for _, other in pairs(lock.claims) do
    if other.ticket == ticket and not other.locks then locks = false end
  end
  put_lease(lock, token, {ticket = ticket, id = id, task = task, mode = mode, state = 'held', host = host,
    since = lock.claims[ticket] and lock.claims[ticket].since or lock.now, locks = locks}, lock.now + lease_ms)
end
close_lease_set(lock)
return completed and 0 or 1
