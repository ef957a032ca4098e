-- Shared: a task lock is a lease set of claims. It is held while any claim has `locks`.
-- A claim has the call's `id`, `task`, `mode` and `ticket`, and `host`, `since` and `state`:
--   sending, queued, period      under the call's ticket
--   held, running, finishing     under the token of one delivery to a worker
--   completed                    a delivery whose twin, of the same ticket, has run
--include lease_set
local claims, deadlines = live()

local function with_worker(claim)
  return claim.state ~= 'sending' and claim.state ~= 'queued' and claim.state ~= 'period'
end

-- The token of the locking claim that lasts longest.
local function holder()
  local best
  for token, claim in pairs(claims) do
    if claim.locks and (not best or deadlines[token] > deadlines[best]) then best = token end
  end
  return best
end

local function stop_locking(ticket)
  for token, claim in pairs(claims) do
    if claim.ticket == ticket and claim.locks then
      claim.locks = false
      put(token, claim)
    end
  end
end
