--include task_lock

-- `by` names this request, so that sending it twice is no conflict. `ms` is how long the claim lasts.
-- `shares_with` is the id of a holder that does not keep this call out, or * for any holder.
local function read_call(arguments)
  local ticket, by, id, task, mode, state, host, ms, shares_with = unpack(arguments)
  return {ticket = ticket, by = by, id = id, task = task, mode = mode, state = state, host = host, ms = ms,
    shares_with = shares_with}
end

-- Return the claim that this same request has already made, if any.
local function own_claim(lock, call)
  local claim = lock.claims[call.ticket]
  return claim and claim.by == call.by and claim
end

-- Return the token of the claim that keeps this call out, if any.
local function find_obstacle(lock, call)
  local token = find_holder(lock)
  if not token or own_claim(lock, call) or call.shares_with == '*' then return false end
  return call.shares_with ~= lock.claims[token].id and token
end

-- Take the lock for the call, unless it is held. Return the reply of task_lock/admit.
local function admit(lock, call)
  local token = find_obstacle(lock, call)
  if token then
    local claim = lock.claims[token]
    if claim.state == 'sending' and not claim.seen then
      -- If the holder's publish fails, it must store that failure for this caller, who now has its id.
      claim.seen = true
      put_lease(lock, token, claim)
    end
    local result_left = claim.result_expires and claim.result_expires - lock.now
    return {claim.id, lock.deadlines[token] - lock.now, claim.task, claim.ticket, result_left}
  end

  local earlier = own_claim(lock, call)
  put_lease(lock, call.ticket, {ticket = call.ticket, by = call.by, id = call.id, task = call.task, mode = call.mode,
    state = call.state, host = call.host, since = lock.now, locks = true, seen = earlier and earlier.seen or nil},
    lock.now + call.ms)
  set_expiry(lock)
  return false
end
