-- Read one page of a shard's slots. A lane is named once for each of its slots.
-- Returns, as JSON, [the next cursor, and then the names of their lanes].
local due, cursor = KEYS[1], ARGV[1]

local page = redis.call('ZSCAN', due, cursor, 'COUNT', 500)
local found = {page[1]}
for i = 1, #page[2], 2 do found[#found + 1] = string.match(page[2][i], ':(.*)') end
return cjson.encode(found)
