-- Make a page of the index due now. Returns the next page's `cursor`, which is 0 after the last page.
--include limit_index
local index = KEYS[1]
local cursor, channel = unpack(ARGV)

even_if_full(index)
local _, now = read_clock()
local next_cursor, page = unpack(redis.call('ZSCAN', index, cursor, 'COUNT', 200))
for i = 1, #page, 2 do look_by(index, page[i], now, channel) end
return next_cursor
