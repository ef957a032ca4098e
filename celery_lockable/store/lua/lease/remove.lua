-- KEYS: leases, records   ARGV: token
--include lease_set
remove(ARGV[1])
expire()
