-- Show operators that the rate `name` backs off for another `ms`, or with 0 that it no longer does. Returns nil.
--include clock
--include even_if_full
local back_offs = KEYS[1]
local name, ms = unpack(ARGV)

even_if_full(back_offs)
local now = read_clock()
redis.call('ZADD', back_offs, digits(now + ms), name)
redis.call('ZREMRANGEBYSCORE', back_offs, '-inf', digits(now))
local last = redis.call('ZRANGE', back_offs, -1, -1, 'WITHSCORES')[2]
if last then redis.call('PEXPIREAT', back_offs, digits(tonumber(last))) end
