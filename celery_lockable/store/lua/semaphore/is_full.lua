-- Returns 1 if the holders that have not lapsed leave no room for a caller with this limit, else 0.
--include semaphore
local set, limit = {leases = KEYS[1], records = KEYS[2]}, ARGV[1]

local taken = redis.call('ZCOUNT', set.leases, digits(read_clock() + 1), '+inf')
return has_room(set, limit, taken) and 0 or 1
