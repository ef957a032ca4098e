-- End a back-off now. Returns {1 if there was one, 1 if calls sleep in the line}.
--include rate
local rate = open_rate(KEYS, ARGV)

local was_backing_off = rate.backs_off_until > rate.now
if was_backing_off then
  rate.backs_off_until = 0
  save_rate(rate)
end
return {was_backing_off and 1 or 0, redis.call('EXISTS', rate.calls)}
