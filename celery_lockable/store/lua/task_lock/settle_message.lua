-- The broker has let go of a message that a worker accepted, so one lease is long enough to remember it. Returns nil.
local accepted = KEYS[1]
local delivery, lease_ms = unpack(ARGV)

if redis.call('GET', accepted) ~= delivery then return end
-- Deleting first makes a full Redis let the script go on.
redis.call('DEL', accepted)
redis.call('SET', accepted, 'done', 'PX', lease_ms)
