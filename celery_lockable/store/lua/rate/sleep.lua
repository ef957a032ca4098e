-- The call `name` now sleeps in the slot that its `note` names. Returns a call line's reply.
--include rate
local rate = open_rate(KEYS, ARGV)
local name, since, note = unpack(ARGV, 3)

leave_rate(rate, name)
add_call(rate, name, since, note)
return wake_in_time(rate, 0)
