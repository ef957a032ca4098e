-- A worker lets go of a delivery. Returns nil. The ending is one of these:
--   done    Other deliveries of the message must not run. The key `done` remembers that for `ms`.
--   again   The message is back in the broker, and its lock may wait there for `ms`.
--   died    The work is left to another delivery of the message.
--include task_lock
local leases, records, done = unpack(KEYS)
local message_ticket, token, ending, ms = unpack(ARGV)

local lock = open_task_lock(leases, records)
even_if_full(leases)
local mine, has_duplicates = lock.claims[token], false
-- The two tickets differ once a later call has reused the task id: see task_lock/receive.
local ticket = mine and mine.ticket or message_ticket
remove_lease(lock, token)

for other_token, other in pairs(lock.claims) do
  if other_token ~= token and other.ticket == ticket then
    has_duplicates = true
    if ending == 'done' and other.state == 'held' then
      other.state, other.locks = 'completed', false
      put_lease(lock, other_token, other)
    elseif ending == 'done' and not is_with_worker(other) then
      remove_lease(lock, other_token)
    end
  end
end

if ending == 'done' and ticket == message_ticket then
  redis.call('SET', done, 1, 'PX', ms)
elseif ending == 'again' and mine and mine.locks and not has_duplicates and ticket == message_ticket then
  mine.state = 'queued'
  put_lease(lock, ticket, mine, lock.now + ms)
end
close_lease_set(lock)
