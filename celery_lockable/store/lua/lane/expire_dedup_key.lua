-- Forget, now or in `ms`, that a lane took a message. Returns nil.
local dedup_key, ms = KEYS[1], ARGV[1]

redis.call('PEXPIRE', dedup_key, ms)
