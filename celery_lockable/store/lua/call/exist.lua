-- Returns for each of these keys 1 if something is noted under it, else 0.
local notes = KEYS

local found = {}
for index, note in ipairs(notes) do found[index] = redis.call('EXISTS', note) end
return found
