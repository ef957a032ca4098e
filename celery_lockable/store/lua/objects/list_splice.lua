-- 'set' or 'remove' a slice of a list, as Python does, by rewriting the list from the slice on. An open end is ''.
-- Returns nil, or the size of an extended slice that the new items do not fit.
--include object
--include rest
local list = open_object(KEYS, ARGV)
local from, to, step, action, items = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6]), ARGV[7], rest(ARGV, 8)

local length = redis.call('LLEN', list.key)
local lowest, highest = 0, length
if step < 0 then lowest, highest = -1, length - 1 end

local function position(index, default)
  if not index then return default end
  return math.max(lowest, math.min(index < 0 and index + length or index, highest))
end

local start = position(from, step > 0 and lowest or highest)
local stop = position(to, step > 0 and highest or lowest)
local size = math.max(math.ceil((stop - start) / step), 0)
if action == 'set' and step ~= 1 and size ~= #items then return size end
if size == 0 and #items == 0 then return written(list, false) end

local first = step > 0 and start or start + (size - 1) * step
local tail, new = redis.call('LRANGE', list.key, first, -1), step == 1 and items or {}
for n = 1, size do tail[start + (n - 1) * step - first + 1] = step ~= 1 and items[n] or false end
for n = 1, #tail do
  if tail[n] then new[#new + 1] = tail[n] end
end
if first == 0 then redis.call('DEL', list.key) else redis.call('LTRIM', list.key, 0, first - 1) end
add_all('RPUSH', list.key, new)
return written(list, false)
