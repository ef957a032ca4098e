--script changes/write
-- Write the `record` of one change, unless a process with another token has begun that change. Returns 1 if it was
-- written, and otherwise 0. A change's first record sets `last_begun`, and its last sets `last_ended`.
--include clock
--include even_if_full
local records, order, last_begun, last_ended = unpack(KEYS)
local id, record, keep_ms, most = ARGV[1], cjson.decode(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])

local now = read_clock()
local earlier = cjson.decode(redis.call('HGET', records, id) or '{}')
if earlier.token and earlier.token ~= record.token then return 0 end
even_if_full(order)  -- an operator purges a lane to make room
record.began_at, record.written_at = earlier.began_at or now, now
redis.call('HSET', records, id, cjson.encode(record))
redis.call('ZADD', order, digits(now), id)
local too_many = math.max(redis.call('ZCOUNT', order, '-inf', digits(now - keep_ms)), redis.call('ZCARD', order) - most)
for _, old in ipairs(too_many > 0 and redis.call('ZRANGE', order, 0, too_many - 1) or {}) do
  redis.call('ZREM', order, old)
  redis.call('HDEL', records, old)
end
redis.call('PEXPIRE', records, keep_ms)
redis.call('PEXPIRE', order, keep_ms)
if not earlier.token then redis.call('SET', last_begun, record.token, 'PX', keep_ms) end
if record.state ~= 'running' then redis.call('SET', last_ended, record.token, 'PX', keep_ms) end
return 1


--script changes/read
-- Returns Redis's time in ms, and then the record of the change `id`. Without an id, the `most` last written follow.
--include clock
local records, order = unpack(KEYS)
local id, most = ARGV[1], tonumber(ARGV[2])

local found = {(read_clock())}
for _, each in ipairs(id ~= '' and {id} or redis.call('ZREVRANGE', order, 0, most - 1)) do
  found[#found + 1] = redis.call('HGET', records, each) or nil
end
return found
