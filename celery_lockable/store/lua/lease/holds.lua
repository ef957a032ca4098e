-- Returns 1 if the token has a lease that has not lapsed, else 0.
--include clock
local leases, token = KEYS[1], ARGV[1]

return is_live(leases, token, read_clock()) and 1 or 0
