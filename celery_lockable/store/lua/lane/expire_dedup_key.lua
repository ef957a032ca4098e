-- Forget, now or soon, that a lane took a message.
local dedup_key, ms = KEYS[1], ARGV[1]
return redis.call('PEXPIRE', dedup_key, ms)
