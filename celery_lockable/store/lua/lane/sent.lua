-- The message is in the broker. A worker can die with it unread, which only another copy repairs, so copies
-- follow after 1, 4, 16... leases if the message seems lost, and always after the period. The first to arrive
-- redeems the ticket.
-- ARGV: ..., ticket, ms until the message is due, period in ms
--include lane
even_if_full(due)
local slot = get(ARGV[3])
if slot and slot.state == 'sending' then
  slot.state = 'queued'
  put(ARGV[3], slot, ARGV[4] + ARGV[5])
  local pause = lease * 4 ^ (slot.copies or 0)
  if pause < tonumber(ARGV[5]) then redis.call('ZADD', sent, digits(now + ARGV[4] + pause), member(ARGV[3])) end
end
