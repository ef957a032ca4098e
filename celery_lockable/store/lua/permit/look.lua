-- Hand on any permit that has lapsed, or that a thread has left for the calls. Returns a call line's reply.
--include permit_line
local permit = open_permit_line(KEYS, ARGV)

serve_in_turn(permit, step_out(permit))
wake_all_that_are_left(permit)
return close_permit_line(permit, 0)
