-- The body has ended, though its result may not be stored yet.
-- ARGV: ..., token
--include lane
even_if_full(due)
local slot = get(ARGV[3])
if slot then
  slot.state = 'finishing'
  put(ARGV[3], slot)
end
