-- The index is a sorted set of the run limits that calls wait for, each by when a worker must next look at it, in
-- microseconds. Every worker keeps a timer for the earliest, and hears on `channel` when there is an earlier one.
--include clock
--include even_if_full

-- The score always changes, which is how limits/settle notices that a call has come since the worker looked.
local function look_by(index, limit, time, channel)
  local old = tonumber(redis.call('ZSCORE', index, limit)) or math.huge
  local earliest = tonumber(redis.call('ZRANGE', index, 0, 0, 'WITHSCORES')[2]) or math.huge
  redis.call('ZADD', index, digits(math.min(time, old - 1)), limit)
  if time < earliest then redis.pcall('PUBLISH', channel, '') end
end
