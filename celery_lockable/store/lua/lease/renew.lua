-- Renew one lease. A lapsed one that is still listed is safe to renew: whoever grants its place removes it first.
-- KEYS: leases[, records]   ARGV: token, ms   Result: 1 if it is still held
--include lease_set
even_if_full(leases)
if not redis.call('ZSCORE', leases, ARGV[1]) then return 0 end
redis.call('ZADD', leases, digits(now + ARGV[2]), ARGV[1])
if records then expire() end
return 1
