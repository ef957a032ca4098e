-- Wake the calls whose turns are near. Returns a call line's reply.
--include rate
local rate = open_rate(KEYS, ARGV)

local reply = wake_in_time(rate, 0)
wake_all_that_are_left(rate)
reply[2] = rate.to_wake
return reply
