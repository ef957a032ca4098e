--include task_lock

-- `by` names this request, so that sending it twice is no conflict. `ms` is how long the claim lasts.
-- `shares_with` is the id of a holder that does not keep this call out, or * for any holder.
-- `record` is the claim as JSON, but for its `since`.
local function read_call(arguments)
  local ticket, by, shares_with, ms, record = unpack(arguments)
  return {ticket = ticket, by = by, shares_with = shares_with, ms = ms, record = record}
end

-- Return the claim that this same request has already made, if any.
local function own_claim(lock, call)
  local claim = lock.claims[call.ticket]
  return claim and claim.by == call.by and claim
end

-- Return the token of the claim that keeps this call out, if any.
local function find_obstacle(lock, call)
  local token = find_holder(lock, true)
  if not token or own_claim(lock, call) or call.shares_with == '*' then return false end
  return call.shares_with ~= lock.claims[token].id and token
end

-- Return what task_lock/admit tells a rejected call.
local function reject(lock, token)
  local claim = lock.claims[token]
  if not claim.seen and not is_with_worker(claim) then
    -- If the holder's publish fails, it must store that failure for this caller, who now has its id. A lock that is
    -- no longer than a lease skips the state 'sending', so the state does not tell whether the publish is over.
    even_if_full(lock.leases)
    claim.seen = true
    put_lease(lock, token, claim)
  end
  local result_left = claim.result_expires and claim.result_expires - lock.now
  return cjson.encode({claim.id, lock.deadlines[token] - lock.now, claim.task, claim.ticket, claim.mode, claim.state,
    claim.since, result_left})
end

-- Every accepted call comes here, so it spends no step on JSON, or on finding the last deadline if it has the only one.
local function add_claim(lock, call)
  local earlier, deadline = own_claim(lock, call), digits(lock.now + call.ms)
  local start = '{"since":' .. digits(lock.now) .. (earlier and earlier.seen and ',"seen":true,' or ',')
  redis.call('HSET', lock.records, call.ticket, start .. string.sub(call.record, 2))
  redis.call('ZADD', lock.leases, deadline, call.ticket)
  if next(lock.claims) then return set_expiry(lock) end
  redis.call('PEXPIREAT', lock.leases, deadline)
  redis.call('PEXPIREAT', lock.records, deadline)
end
