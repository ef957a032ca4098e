-- The call is in the broker: make its claim last `ms` from when it was taken, unless a worker has it already.
-- Returns nil.
--include lease_set
local leases, records, index = unpack(KEYS)
local ticket, state, ms = unpack(ARGV)

even_if_full(leases)
local claim = redis.call('HGET', records, ticket)
claim = claim and cjson.decode(claim)
if not claim or claim.state ~= 'sending' then return end
claim.state = state
local set = {leases = leases, records = records}
put_lease(set, ticket, claim, claim.since + ms)
set_expiry(set)
if index ~= leases then redis.call('PEXPIREAT', index, digits(claim.since + ms)) end
