-- On a Redis broker: acknowledge a taken message or, given a due time, defer it. Returns nil.
--include even_if_full
local taken, unacked, unacked_index = unpack(KEYS)
local tag, due, unacked_score = unpack(ARGV)

even_if_full(taken)
if due then
  redis.call('ZADD', taken, 'XX', due, tag)
  redis.call('ZADD', unacked_index, 'XX', unacked_score, tag)
else
  redis.call('ZREM', taken, tag)
  redis.call('HDEL', unacked, tag)
  redis.call('ZREM', unacked_index, tag)
end
