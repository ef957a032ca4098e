-- A worker lets go of a delivery. Returns a sleeper for the worker to wake, or nil. The ending is one of these:
--   done    Other deliveries of the message must not run. The key `done` remembers that for `ms`, or for `cancel_ms`
--           if the call was cancelled.
--   again   The message is back in the broker, and its lock may wait there for `ms`.
--   parked  As `again`, but the call waits in the scheduler. If it waits for a run to end, `sleeper` is what it awaits.
--   copy    As `parked`, and what it waits for may be another delivery of the same message.
--   died    The work is left to another delivery of the message.
--include call_index
--include task_lock
local leases, records, done, sleepers, index = unpack(KEYS)
local message_ticket, token, ending, ms, cancel_ms, sleeper, lease_ms, index_entry = unpack(ARGV)

-- Every script reads every claim, so a crowd of parked calls keeps only so many. The lock is still held by those.
local MOST_PARKED_CLAIMS = 8

local lock = open_task_lock(leases, records)
even_if_full(leases)
local mine, has_duplicates, holders, is_running = lock.claims[token], false, 0, false
-- The two tickets differ once a later call has reused the task id: see task_lock/receive.
local ticket = mine and mine.ticket or message_ticket
remove_lease(lock, token)

for other_token, other in pairs(lock.claims) do
  if other_token ~= token then
    holders, is_running = holders + (other.locks and 1 or 0), is_running or has_begun(other)
  end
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

local will_return = mine and (ending == 'again' or ending == 'copy' or (ending == 'parked' and holders < MOST_PARKED_CLAIMS))
local is_cancelled = (mine and mine.cancelled) or string.find(redis.call('GET', done) or '', '^cancelled')
-- A revived claim may be a late copy's, of a call that has run elsewhere. The broker will then deliver nothing.
if ending == 'again' and mine and mine.revived and not is_cancelled then ms = digits(math.min(ms, lease_ms)) end
if is_cancelled and ending == 'done' then
  redis.call('SET', done, 'cancelled', 'NX')
  redis.call('PEXPIRE', done, cancel_ms)
elseif is_cancelled and mine and ending ~= 'died' then
  -- The message is on its way somewhere, and `ms` is how long that may take.
  redis.call('SET', done, 'cancelled', 'NX', 'PX', ms)
  if redis.call('PTTL', done) < tonumber(ms) then redis.call('PEXPIRE', done, ms) end
elseif ending == 'done' and ticket == message_ticket then
  redis.call('SET', done, 1, 'PX', ms)
elseif mine and ending == 'copy' and (has_duplicates or mine.state == 'completed') then
  -- It stays, so that the other delivery can mark it as completed however long it is parked.
  mine.locks = false
  put_lease(lock, parked_copy(ticket), mine, lock.now + ms)
elseif will_return and mine.locks and not has_duplicates and ticket == message_ticket then
  mine.state = 'queued'
  put_lease(lock, ticket, mine, lock.now + ms)
end
close_lease_set(lock)

if is_indexed(lock, index, index_entry) and not (has_duplicates and ending ~= 'done') then
  redis.call('PEXPIRE', index, (ending == 'done' or ending == 'died') and 0 or ms)
end

if sleeper ~= '' then
  -- A sleeper also wakes by itself within a lease, and then leaves its entry behind.
  redis.call('ZREMRANGEBYSCORE', sleepers, '-inf', digits(lock.now - lease_ms))
  redis.call('ZADD', sleepers, digits(lock.now), sleeper)
  redis.call('PEXPIRE', sleepers, lease_ms)
end
if not is_running or (mine and has_begun(mine)) then return redis.call('ZPOPMIN', sleepers)[1] end
