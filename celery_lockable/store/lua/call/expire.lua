-- Make a key go after `ms`, or at once for 0. Returns nil.
local note, ms = KEYS[1], ARGV[1]

redis.call('PEXPIRE', note, ms)
