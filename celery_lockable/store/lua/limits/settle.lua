-- A worker has looked at `limit` under `claim`. The next look is in `ms`, or with -1 never. Returns nil.
--include limit_index
local index = KEYS[1]
local limit, claim, ms, channel = unpack(ARGV)

even_if_full(index)
local _, now = read_clock()
if tonumber(redis.call('ZSCORE', index, limit)) == tonumber(claim) then redis.call('ZREM', index, limit) end
if ms ~= '-1' then look_by(index, limit, now + ms * 1000, channel) end
