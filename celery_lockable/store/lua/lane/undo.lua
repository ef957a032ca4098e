-- Take back a `begin`, as another limit keeps the body from starting.
-- ARGV: ..., token
--include lane
even_if_full(due)
local slot = get(ARGV[3])
if slot and slot.state == 'running' then
  slot.state = 'held'
  put(ARGV[3], slot)
end
