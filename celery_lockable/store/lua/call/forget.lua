-- Remove a call's note, unless a retry has written its own. Returns nil.
local note, text = KEYS[1], ARGV[1]

if redis.call('GET', note) == text then redis.call('DEL', note) end
