-- Look for work in one shard. Returns {the slots that have lapsed, the slots whose message is slow to arrive}.
--include clock
local due, sent = unpack(KEYS)
local max_lapsed, max_slow = unpack(ARGV)

local now = digits(read_clock())
return {
  redis.call('ZRANGEBYSCORE', due, '-inf', now, 'LIMIT', 0, max_lapsed),
  redis.call('ZRANGEBYSCORE', sent, '-inf', now, 'LIMIT', 0, max_slow),
}
