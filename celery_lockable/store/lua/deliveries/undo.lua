-- Take back a start that deliveries/begin counted. Returns nil.
--include even_if_full
local count_key, leases = unpack(KEYS)
local token = ARGV[1]

even_if_full(leases)
local count = cjson.decode(redis.call('GET', count_key) or '{}')
if count.token ~= token then return end
count.token, count.starts, count.last = nil, count.starts - 1, 0
if count.unsurvived then count.unsurvived[token] = nil end
if count.starts == count.assumed then
  redis.call('DEL', count_key)  -- nothing has been counted, and another worker may have ended the call
else
  redis.call('SET', count_key, cjson.encode(count), 'KEEPTTL')
end
