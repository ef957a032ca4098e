-- The call `name` gives up its permit, which is under `token`, and its reservation or its place in line.
-- With a `keep_ms` above 0, the permit becomes a reservation for that long instead. Returns a call line's reply.
--include permit_line
local permit = open_permit_line(KEYS, ARGV)
local name, token, keep_ms = ARGV[4], ARGV[5], tonumber(ARGV[6])

local mine = keep_ms > 0 and get_record(permit, token)
remove_lease(permit, token)
if mine then
  mine.kept = mine.kept or permit.now
  put_lease(permit, reservation(name), mine, permit.now + keep_ms)
elseif keep_ms == 0 then
  remove_lease(permit, reservation(name))
end
if redis.call('EXISTS', permit.notes, permit.line, permit.waking) == 0 then
  close_lease_set(permit)
  return {0, {}, -1}
end
remove_call(permit, name)
serve_in_turn(permit, step_out(permit))
return close_permit_line(permit, 0)
