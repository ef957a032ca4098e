-- Take back a `begin`, as the body has not started. Returns 1 if the lane has meanwhile given the call up.
--include lane
--include lane_given_up
local lane, token = open_lane(KEYS, ARGV), ARGV[3]

even_if_full(lane.due)
local slot = get_slot(lane, token)
if not slot then return was_given_up(lane, token) end
if slot.state ~= 'running' then return end
if slot.replaced then  -- the next worker to look for overdue slots records it, and sends the new call
  remove_slot(lane, token)
  redis.call('ZADD', lane.due, 0, member(lane, retire(lane, slot.call, 'replaced')))
  return
end
slot.state = 'held'
put_slot(lane, token, slot)
