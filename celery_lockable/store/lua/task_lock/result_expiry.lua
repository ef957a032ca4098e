-- Note when the result of a period's holder will expire, so that a later duplicate does not wait for it.
-- KEYS: leases, records   ARGV: the holder's id, ms until its result expires
--include task_lock
even_if_full(leases)
local id, ms = ARGV[1], ARGV[2]
for token, claim in pairs(claims) do
  if claim.id == id and claim.mode == 'period' then
    claim.result_expires = now + ms
    put(token, claim)
  end
end
