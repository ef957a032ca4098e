-- Remove one lease and its record. Returns nil.
--include lease_set
local set, token = {leases = KEYS[1], records = KEYS[2]}, ARGV[1]

remove_lease(set, token)
close_lease_set(set)
