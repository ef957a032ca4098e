-- A worker redeems a ticket, which makes every other copy of the message stale.
-- ARGV: ..., ticket, token, host   Result: the slot's redeliveries so far, or 'stale' or 'forgotten'
--include lane
even_if_full(due)
local slot = get(ARGV[4]) or redeem(ARGV[3], ARGV[4], ARGV[5])
return slot and (slot.redeliveries or 0) or why_missing(ARGV[3])
