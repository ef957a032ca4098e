-- The call `name` now sleeps in the slot that its `note` names. If its turn has come meanwhile, it is woken at once.
-- Returns a call line's reply.
--include permit_line
local permit = open_permit_line(KEYS, ARGV)
local name, since, note = unpack(ARGV, 4)

if get_record(permit, reservation(name)) then wake_later(permit, note) else add_call(permit, name, since, note) end
serve_in_turn(permit, step_out(permit))
return close_permit_line(permit, 0)
