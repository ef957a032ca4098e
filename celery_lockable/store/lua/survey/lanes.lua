-- Returns as JSON the `cursor` of the next page, and then the length of each lane on this page.
--include lane_length
local cursor = args.cursor

local page = redis.call('HSCAN', base .. 'lanes', cursor, 'COUNT', 200)
local found = {page[1]}
for i = 1, #page[2], 2 do found[#found + 1] = length_of(open_lane(page[2][i])) end
return cjson.encode(found)
