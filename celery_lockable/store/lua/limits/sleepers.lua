-- Read a page of the calls that sleep in a limit's line.
-- Returns {how many sleep, {{a call's note, its arrival in microseconds}, ...}}.
local calls, notes, first, most = KEYS[1], KEYS[2], tonumber(ARGV[1]), tonumber(ARGV[2])

local page, found = redis.call('ZRANGE', calls, first, first + most - 1, 'WITHSCORES'), {}
for i = 1, #page, 2 do
  local note = redis.call('HGET', notes, page[i])
  if note then found[#found + 1] = {note, page[i + 1]} end
end
return {redis.call('ZCARD', calls), found}
