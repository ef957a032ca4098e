-- Let go of a slot: to the same call if it is to run again, else to the next.
-- ARGV: ..., token, again, ticket or ''   Result: the slots to send, or 'forgotten'
--include lane
even_if_full(due)
local slot = get(ARGV[3])
if not slot then return is_forgotten(tickets, ARGV[5]) and 'forgotten' or handed end
remove(ARGV[3])
if slot.retry or ARGV[4] == '1' then
  send_again(slot)
else
  redis.call('HDEL', calls, slot.call)
end
fill()
return handed
