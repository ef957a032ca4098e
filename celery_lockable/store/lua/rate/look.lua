-- Wake the calls whose turns are near. Returns a call line's reply.
--include rate
local rate = open_rate(KEYS, ARGV)

local reply = wake_in_time(rate, 0)
wake_all_that_are_left(rate)
reply[2] = rate.to_wake
-- Operators find a back-off through the index of limits, so it stays there until it ends.
if reply[3] < 0 and rate.backs_off_until > rate.now then reply[3] = math.ceil((rate.backs_off_until - rate.now) / 1000) end
return reply
