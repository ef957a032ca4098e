-- KEYS: leases   Result: how many have not lapsed
--include clock
return redis.call('ZCOUNT', KEYS[1], digits(now + 1), '+inf')
