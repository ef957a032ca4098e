-- Returns what is noted of a call under this key, or nil.
local note = KEYS[1]

return redis.call('GET', note)
