-- KEYS: leases   ARGV: token   Result: 1 if the token's lease has not lapsed
--include clock
return (tonumber(redis.call('ZSCORE', KEYS[1], ARGV[1])) or 0) > now and 1 or 0
