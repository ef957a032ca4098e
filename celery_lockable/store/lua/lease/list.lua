-- Read one page of a lease set. It writes nothing, not even to remove a lapsed lease, which may yet be renewed.
-- Returns JSON: [the next cursor, the clock in ms, [token, ms left, record]...].
--include clock
local leases, records, cursor = KEYS[1], KEYS[2], ARGV[1]

local now = read_clock()
local next_cursor, scores = unpack(redis.call('ZSCAN', leases, cursor, 'COUNT', 200))
local parts = {cjson.encode(next_cursor), digits(now)}
for i = 1, #scores, 2 do
  local token, left = scores[i], tonumber(scores[i + 1]) - now
  local record = left > 0 and redis.call('HGET', records, token)
  if record then parts[#parts + 1] = '[' .. cjson.encode(token) .. ',' .. digits(left) .. ',' .. record .. ']' end
end
return '[' .. table.concat(parts, ',') .. ']'
