-- The thread `name` no longer waits. Returns nil.
--include rate
local rate, name = {threads = KEYS[2], deadlines = KEYS[3]}, ARGV[1]

leave_rate(rate, name)
