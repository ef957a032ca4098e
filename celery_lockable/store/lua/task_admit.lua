-- Take the lock for a call, unless it is held. `by` names this request, so that a repeat is no conflict.
-- `heir` is the id of a holder that may be joined, or * for any.
-- KEYS: leases, records   ARGV: ticket, by, id, task, mode, state, host, ms, heir
-- Result: nothing if admitted, else the holder's id, ms left, task and ticket, and its result's ms left if known
--include task_shared
local ticket, by, heir = ARGV[1], ARGV[2], ARGV[9]
local repeated = claims[ticket] and claims[ticket].by == by and claims[ticket]

local token = holder()
local claim = claims[token or '']
if claim and not repeated and heir ~= '*' and heir ~= claim.id then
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
