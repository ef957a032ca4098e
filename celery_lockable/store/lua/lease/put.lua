-- Add a lease that excludes nobody. It only shows operators that something is there. Returns nil.
--include lease_set
local leases, records = unpack(KEYS)
local token, record, lease_ms = ARGV[1], cjson.decode(ARGV[2]), ARGV[3]

local set = open_lease_set(leases, records)
even_if_full(leases)
live_leases(set)
put_lease(set, token, record, set.now + lease_ms)
set_expiry(set)
