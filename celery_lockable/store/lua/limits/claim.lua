-- Take up to `most` limits that are due. If the caller does not settle one within `claim_ms`, it is due again.
-- Returns {those limits, the claim, the ms until the next is due or -1}.
--include limit_index
local index = KEYS[1]
local most, claim_ms = unpack(ARGV)

even_if_full(index)
local _, now = read_clock()
local due, claim = redis.call('ZRANGEBYSCORE', index, '-inf', digits(now), 'LIMIT', 0, most), digits(now + claim_ms * 1000)
for _, limit in ipairs(due) do redis.call('ZADD', index, claim, limit) end
local earliest = redis.call('ZRANGE', index, 0, 0, 'WITHSCORES')[2]
return {due, claim, earliest and math.max(math.ceil((earliest - now) / 1000), 0) or -1}
