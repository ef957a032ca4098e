-- The call with this `note` has been woken: see includes/call_line. Returns nil.
local waking, note = KEYS[1], ARGV[1]

redis.call('SREM', waking, note)
