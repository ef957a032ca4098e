-- Read one page of a lease set. It writes nothing, not even to remove a lapsed lease, which may yet be renewed.
-- KEYS: leases, records   ARGV: cursor   Result: JSON, [next cursor, the clock in ms, [token, ms left, record]...]
--include clock
local page = redis.call('ZSCAN', KEYS[1], ARGV[1], 'COUNT', 200)
local parts, scores = {cjson.encode(page[1]), digits(now)}, page[2]
for i = 1, #scores, 2 do
  local left = tonumber(scores[i + 1]) - now
  local record = left > 0 and redis.call('HGET', KEYS[2], scores[i])
  if record then parts[#parts + 1] = '[' .. cjson.encode(scores[i]) .. ',' .. digits(left) .. ',' .. record .. ']' end
end
return '[' .. table.concat(parts, ',') .. ']'
