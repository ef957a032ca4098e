-- Returns as JSON one `lane`: up to `slots` of the calls in its slots, its bursts, and `parked` calls from `offset` on.
--include call_view
--include lane_length
local lane, slots, offset, parked = open_lane(args.lane), args.slots, args.offset, args.parked

local bursts = {}
for _, id in pairs(lane.bursts) do bursts[#bursts + 1] = id end
local page = parked > 0 and redis.call('ZRANGE', key('parked', lane.name), offset, offset + parked - 1) or {}
return cjson.encode({length = length_of(lane), used = lane.used, limit = lane.limit, paused = lane.paused or false,
  slots = views_in_slots(lane.name, slots), bursts = views_of(bursts), parked = views_of(page)})
