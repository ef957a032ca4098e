-- Shared: take the lock for a call, unless it is held. `by` names this request, so that a repeat is no conflict.
-- `heir` is the id of a holder that may be joined, or * for any.
-- KEYS: leases, records   ARGV: ticket, by, id, task, mode, state, host, ms, heir
--include task_lock
local ticket, by, heir = ARGV[1], ARGV[2], ARGV[9]
local repeated = claims[ticket] and claims[ticket].by == by and claims[ticket]

-- The token of the claim that keeps this call out, if any.
local function obstacle()
  local token = holder()
  return token and not repeated and heir ~= '*' and heir ~= claims[token].id and token
end

-- Return nothing if the call is admitted, else what task_admit says of the holder.
local function admit()
  local token = obstacle()
  if token then
    local claim = claims[token]
    if claim.state == 'sending' and not claim.seen then
      claim.seen = true  -- if its publish fails, this caller must hear of it
      put(token, claim)
    end
    local result_left = claim.result_expires and claim.result_expires - now
    return {claim.id, deadlines[token] - now, claim.task, claim.ticket, result_left}
  end

  put(ticket, {ticket = ticket, by = by, id = ARGV[3], task = ARGV[4], mode = ARGV[5], state = ARGV[6],
    host = ARGV[7], since = now, locks = true, seen = repeated and repeated.seen or nil}, now + ARGV[8])
  expire()
  return false
end
