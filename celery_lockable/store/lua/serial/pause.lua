-- Pause or resume a serial queue. A user who may not publish still succeeds: workers also read the roster unasked.
-- KEYS: paused   ARGV: SADD or SREM, queue, channel   Result: 1 if that changed anything
local changed = redis.call(ARGV[1], KEYS[1], ARGV[2])
redis.pcall('PUBLISH', ARGV[3], '')
return changed
