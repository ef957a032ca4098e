-- The message is in the broker, and is due in `delay_ms`. A worker can die with it unread, which only another copy
-- repairs. So copies follow after 1, 4, 16... leases if the message seems lost, and always after `period_ms`. The
-- first to arrive redeems the ticket. Given a broker's list and an entry, it also publishes the message. Returns nil.
--include lane
local lane = open_lane(KEYS, ARGV)
local ticket, delay_ms, period_ms = ARGV[3], ARGV[4], tonumber(ARGV[5])
local queue, entry = KEYS[8], ARGV[6]

even_if_full(lane.due)
local slot = get_slot(lane, ticket)
if not slot or slot.state ~= 'sending' then return end
if queue then redis.call('LPUSH', queue, entry) end
slot.state = 'queued'
put_slot(lane, ticket, slot, delay_ms + period_ms)
local pause = lane.lease * 4 ^ (slot.copies or 0)
if pause < period_ms then redis.call('ZADD', lane.sent, digits(lane.now + delay_ms + pause), member(lane, ticket)) end
