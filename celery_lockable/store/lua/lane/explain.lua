-- Say where one call is. Returns nil if it has left the lane, or else
-- {its message's head, its position or 0, 1 if the lane is paused, the heads of the calls that have a slot
-- [, its own slot, ms until that lapses]}.
--include lane_search
local lane = open_lane(KEYS, ARGV)
local call, parked_ms = unpack(ARGV, 3)

if redis.call('HEXISTS', lane.calls, call) == 0 or is_cancelled(lane, call) then return false end
local head, paused, index = head_of(lane, call), is_paused(lane) and 1 or 0, index_of(lane, parked_ms, call)
local token, slot
if not index then token, slot = slot_of(lane, call) end
if slot then
  local deadline = tonumber(redis.call('ZSCORE', lane.due, member(lane, token))) or lane.now
  slot.state = shown_state(slot)
  return {head, 0, paused, {}, cjson.encode(slot), deadline - lane.now}
end
-- If it is in neither place, Redis's clock went back, and it is somewhere deep in the list.
return {head, index and position_at(lane, index) or redis.call('LLEN', lane.waiting), paused, slot_heads(lane)}
