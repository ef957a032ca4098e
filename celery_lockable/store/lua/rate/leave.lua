-- The thread or call `name` gives up its place in line. Returns a call line's reply.
--include rate
local rate, name = open_rate(KEYS, ARGV), ARGV[3]

leave_rate(rate, name)
remove_call(rate, name)
return close_call_line(rate, 0, 0)
