-- End a back-off now. Returns 1 if there was one.
--include rate
local rate = open_rate(KEYS, ARGV)

if rate.backs_off_until <= rate.now then return 0 end
rate.backs_off_until = 0
save_rate(rate)
return 1
