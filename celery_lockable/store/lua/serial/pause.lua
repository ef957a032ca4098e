-- Pause a serial queue with SADD, or resume it with SREM. Returns 1 if that changed anything, else 0.
local paused = KEYS[1]
local command, queue, channel = unpack(ARGV)

local changed = redis.call(command, paused, queue)
-- A user who may not publish still succeeds, as workers also read the roster unasked.
redis.pcall('PUBLISH', channel, '')
return changed
