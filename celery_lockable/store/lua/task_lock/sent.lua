-- The call is in the broker: make its claim last `ms` from when it was taken, unless that has been done already.
-- A period's claim that has lapsed meanwhile is put back, if the lock is still free: see task_lock/admit_period.
-- Returns nil.
--include task_lock
local leases, records, index, unconfirmed = unpack(KEYS)
local ticket, state, ms, lease_ms = unpack(ARGV)

even_if_full(leases)
local lock, copy = open_task_lock(leases, records), redis.call('GET', unconfirmed)
local claim = lock.claims[ticket]
if copy then
  redis.call('DEL', unconfirmed)
  copy = cjson.decode(copy)
  if not claim and lock.now >= copy.since + lease_ms and not find_holder(lock) then claim = copy end
end
if not claim or claim.state ~= 'sending' then return end
claim.state = state
put_lease(lock, ticket, claim, claim.since + ms)
set_expiry(lock)
if index ~= leases then redis.call('PEXPIREAT', index, digits(claim.since + ms)) end
