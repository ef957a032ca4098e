-- Have a worker look at `limit` within `ms`. If `tell_all` is 1, every worker also looks at it now. Returns nil.
--include limit_index
local index = KEYS[1]
local limit, ms, channel, tell_all = unpack(ARGV)

even_if_full(index)
local _, now = read_clock()
look_by(index, limit, now + ms * 1000, channel)
if tell_all == '1' then redis.pcall('PUBLISH', channel, limit) end
