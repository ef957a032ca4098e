-- A worker takes over an admitted call, whoever else holds the lock by now.
-- `first_delivery` says that the message cannot be a copy, so all else under its ticket is an earlier call's.
-- Returns 'completed' if another delivery has completed this attempt, or 'cancelled', or else nil.
--include call_index
--include task_lock
local leases, records, done, index = unpack(KEYS)
local ticket, token, id, task, mode, host, lease_ms = unpack(ARGV)
local locks, first_delivery = ARGV[8] == '1', ARGV[9] == '1'
local index_entry, eta = ARGV[10], tonumber(ARGV[11])

local lock = open_task_lock(leases, records)
even_if_full(leases)
local ended = redis.call('GET', done)
local cancelled = ended and string.find(ended, '^cancelled')
if first_delivery and not cancelled then
  ended = false
  redis.call('DEL', done)
  for other_token, earlier in pairs(lock.claims) do
    if earlier.ticket == ticket and other_token ~= token and is_with_worker(earlier) then
      earlier.ticket = other_token
      put_lease(lock, other_token, earlier)
    end
  end
end
local copy = lock.claims[parked_copy(ticket)]
local completed = ended or (copy and copy.state == 'completed' and copy.ticket == ticket)

if copy then
  remove_lease(lock, parked_copy(ticket))
  lock.claims[parked_copy(ticket)] = nil
end
if lock.claims[ticket] then remove_lease(lock, ticket) end
if not completed then
  for _, other in pairs(lock.claims) do
    if other.ticket == ticket and not other.locks then locks = false end
  end
  local queued, mine = lock.claims[ticket], lock.claims[token]  -- it has `mine` if the reply was lost
  local revived = not queued and (not mine or mine.revived) or nil
  put_lease(lock, token, {ticket = ticket, id = id, task = task, mode = mode, state = 'held', host = host,
    since = queued and queued.since or lock.now, locks = locks, eta = eta, revived = revived}, lock.now + lease_ms)
  index_call(lock, index, index_entry, lease_ms)
end
close_lease_set(lock)
return cancelled and 'cancelled' or completed and 'completed' or false
