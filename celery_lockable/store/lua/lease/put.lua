-- Add a lease that excludes nobody. It only shows operators that something is there.
-- KEYS: leases, records   ARGV: token, JSON record, ms
--include lease_set
even_if_full(leases)
live()
put(ARGV[1], cjson.decode(ARGV[2]), now + ARGV[3])
expire()
