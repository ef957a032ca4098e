-- Let go of a slot: to the same call if it is to run again, else to the next.
-- ARGV: ..., token, again   Result: the slots to send
--include lane_shared
local slot = get(ARGV[3])
if not slot then return handed end
remove(ARGV[3])
if slot.retry or ARGV[4] == '1' then
  send(slot.call)
else
  redis.call('HDEL', calls, slot.call)
end
fill()
return handed
