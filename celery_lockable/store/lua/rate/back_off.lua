-- Let nothing start for `ms`. It never shortens a back-off. Returns the ms that the back-off now has left.
--include rate
local rate, ms = open_rate(KEYS, ARGV), ARGV[3]

rate.backs_off_until = math.max(rate.backs_off_until, rate.now + ms * 1000)
save_rate(rate)
return math.ceil((rate.backs_off_until - rate.now) / 1000)
