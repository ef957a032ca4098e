-- Assign to or delete a slice of a list, as Python does, by rewriting the list from the slice on.
-- ARGV: ..., start, stop ('' for either end), step, 'set' or 'remove', the new items
-- Result: nil; or the size of an extended slice that the new items do not fit
--include object
local length, step, setting, given = redis.call('LLEN', key), tonumber(ARGV[6]), ARGV[7] == 'set', #ARGV - 7
local lowest, highest = 0, length
if step < 0 then lowest, highest = -1, length - 1 end

local function position(text, default)
  local index = tonumber(text)
  if not index then return default end
  return math.max(lowest, math.min(index < 0 and index + length or index, highest))
end

local start = position(ARGV[4], step > 0 and lowest or highest)
local stop = position(ARGV[5], step > 0 and highest or lowest)
local size = math.max(math.ceil((stop - start) / step), 0)
if setting and step ~= 1 and size ~= given then return size end
if size == 0 and given == 0 then return written(false) end

local first = step > 0 and start or start + (size - 1) * step
local tail, new = redis.call('LRANGE', key, first, -1), {}
for n = 1, size do tail[start + (n - 1) * step - first + 1] = step ~= 1 and ARGV[7 + n] or false end
if step == 1 then
  for n = 1, given do new[n] = ARGV[7 + n] end
end
for n = 1, #tail do
  if tail[n] then new[#new + 1] = tail[n] end
end
if first == 0 then redis.call('DEL', key) else redis.call('LTRIM', key, 0, first - 1) end
add_all('RPUSH', new)
return written(false)
