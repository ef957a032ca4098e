-- List the calls that have a lane's slots: the first hundred or so.
-- Returns, for each, {its state, its host, the ms since it got the slot, its message's head}.
--include lane_search
local lane = open_lane(KEYS, ARGV)

local page, found = redis.call('HSCAN', lane.slots, 0, 'COUNT', 100)[2], {}
for i = 2, #page, 2 do
  local slot = cjson.decode(page[i])
  found[i / 2] = {shown_state(slot), slot.host or '', lane.now - slot.since, head_of(lane, slot.call)}
end
return found
