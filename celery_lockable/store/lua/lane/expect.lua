-- A call with an ETA will come in `ms`, so remember until then which call is the newest. Returns nil.
local newest, ms = KEYS[1], ARGV[1]

redis.call('SET', newest, '0 ', 'NX', 'PX', ms)
if redis.call('PTTL', newest) < tonumber(ms) then redis.call('PEXPIRE', newest, ms) end
