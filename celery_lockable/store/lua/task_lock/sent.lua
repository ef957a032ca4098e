-- The call is in the broker: lengthen its claim, unless a worker has it already.
-- KEYS: leases, records   ARGV: ticket, state, ms from when it was taken
--include lease_set
even_if_full(leases)
local claim = redis.call('HGET', records, ARGV[1])
claim = claim and cjson.decode(claim)
if claim and claim.state == 'sending' then
  claim.state = ARGV[2]
  put(ARGV[1], claim, claim.since + ARGV[3])
  expire()
end
