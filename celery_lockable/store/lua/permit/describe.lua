-- Returns what operators see: see `describe_call_line`. A permit has no back-off.
--include call_line
local limit, threads = open_call_line({}, KEYS, 6, ARGV), KEYS[4]

local calls_entry = redis.call('HGET', limit.notes, '')
local count = redis.call('ZCARD', threads) - (calls_entry and redis.call('ZSCORE', threads, calls_entry) and 1 or 0)
return describe_call_line(limit, {limit.calls}, count, 0)
