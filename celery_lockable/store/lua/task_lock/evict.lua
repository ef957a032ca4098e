-- An operator frees the lock by force. `holds` names the claims to remove, each as "<since>:<token>".
-- If the lock has any other claim, it has changed hands, and nothing is removed.
-- Returns 1 if it removed a claim, else 0.
--include task_lock
local leases, records = unpack(KEYS)
local holds = ARGV

local lock = open_task_lock(leases, records)
even_if_full(leases)
local is_named = {}
for _, hold in ipairs(holds) do is_named[hold] = true end
for token, claim in pairs(lock.claims) do
  if not is_named[digits(claim.since) .. ':' .. token] then return 0 end
end
for token in pairs(lock.claims) do remove_lease(lock, token) end
close_lease_set(lock)
return next(lock.claims) and 1 or 0
