-- Returns what operators see: see `describe_call_line`.
--include rate
local rate = open_rate(KEYS, ARGV)

local backs_off_until = rate.backs_off_until > rate.now and rate.backs_off_until or 0
return describe_call_line(rate, {rate.calls, rate.awake}, redis.call('ZCARD', rate.threads), backs_off_until)
