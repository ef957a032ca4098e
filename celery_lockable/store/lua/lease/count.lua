-- Returns how many leases have not lapsed.
--include clock
local leases = KEYS[1]

return redis.call('ZCOUNT', leases, digits(read_clock() + 1), '+inf')
