-- A task lock is a lease set of claims. It is held while any claim has `locks`.
-- A claim has the call's `id`, `task`, `mode` and `ticket`, and `host`, `since` and `state`:
--   sending, queued, period      under the call's ticket
--   held, running, finishing     under the token of one delivery to a worker
--   completed                    a delivery that must not run, as another with the same ticket has run
-- A claim is `revived` if its message reached a worker after the call's `queued` claim had gone.
--include lease_set

local function open_task_lock(leases, records)
  local lock = open_lease_set(leases, records)
  lock.claims, lock.deadlines = live_leases(lock)
  return lock
end

local function is_with_worker(claim)
  return claim.state ~= 'sending' and claim.state ~= 'queued' and claim.state ~= 'period'
end

local function has_begun(claim)
  return claim.state == 'running' or claim.state == 'finishing'
end

-- Return the token for a second delivery of a message that waits in the scheduler for the first to end.
local function parked_copy(ticket)
  return ticket .. ':copy'
end

-- Return the token of the locking claim that lasts longest, or nothing if the lock is free.
-- `for_new_call` passes over a claim that is `revoked`: see task_lock/mark_revoked.
local function find_holder(lock, for_new_call)
  local best
  for token, claim in pairs(lock.claims) do
    local counts = claim.locks and not (for_new_call and claim.revoked)
    if counts and (not best or lock.deadlines[token] > lock.deadlines[best]) then best = token end
  end
  return best
end

local function stop_locking(lock, ticket)
  for token, claim in pairs(lock.claims) do
    if claim.ticket == ticket and claim.locks then
      claim.locks = false
      put_lease(lock, token, claim)
    end
  end
end
