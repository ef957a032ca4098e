-- ARGV: ..., token   Result: the message in that slot, if any
--include lane
local slot = get(ARGV[3])
return slot and redis.call('HGET', calls, slot.call)
