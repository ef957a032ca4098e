-- Take back a start that deliveries/begin counted. Returns nil.
--include even_if_full
local count_key, leases = unpack(KEYS)
local token = ARGV[1]

even_if_full(leases)
local count = cjson.decode(redis.call('GET', count_key) or '{}')
if count.token ~= token then return end
count.token, count.starts, count.last = nil, count.starts - 1, 0
redis.call('SET', count_key, cjson.encode(count), 'KEEPTTL')
