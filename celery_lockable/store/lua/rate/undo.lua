-- The call `name` does not start after all. Its start is uncounted, unless another has been counted since.
-- It stands in line again, and is expected back in `back_ms`. Returns nil.
--include rate
local rate = open_rate(KEYS, ARGV)
local name, since, paid_before, paid_after, back_ms = unpack(ARGV, 3)

if rate.paid == tonumber(paid_after) then
  rate.paid = tonumber(paid_before)
  save_rate(rate)
end
stand_in(rate, rate.awake, name, tonumber(since), rate.now + back_ms * 1000)
