-- The body has ended, though its result may not be stored yet. Returns nil.
--include lane
local lane, token = open_lane(KEYS, ARGV), ARGV[3]

even_if_full(lane.due)
local slot = get_slot(lane, token)
if not slot then return end
slot.state = 'finishing'
put_slot(lane, token, slot)
if slot.replaced then redis.call('ZREM', lane.due, stop_mark(lane, token)) end
