-- Shared: Redis's clock, in milliseconds, and fence numbers.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Lua's tostring and cjson keep 14 digits, and a fence has 16.
local function digits(number)
  return string.format('%d', number)
end

-- The next fence of `hash`. The clock keeps fences growing after the hash is gone.
local function next_fence(hash)
  local last = tonumber(redis.call('HGET', hash, 'fence')) or 0
  local fence = digits(math.max(last + 1, time[1] * 1000000 + time[2]))
  redis.call('HSET', hash, 'fence', fence)
  return fence
end
