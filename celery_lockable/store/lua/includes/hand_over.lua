-- Tell `waiter`, an entry of a line, that it has been given a permit. `wake` is its wake list.
local function hand_over(waiter, wake, fence, deadline)
  redis.call('RPUSH', wake, fence)
  redis.call('PEXPIREAT', wake, string.format('%d', deadline))
  -- This entry stands for the calls that wait, so the scheduler must now look at the limit: see scheduler_limits.lua.
  local address = string.match(waiter, '^calls %S+ (%[.*)$')
  if not address then return end
  local scheduler, limit = unpack(cjson.decode(address))
  redis.call('ZADD', scheduler .. 'timers', 0, 'L' .. limit)
  redis.pcall('PUBLISH', scheduler .. 'wake:' .. (redis.call('HGET', scheduler .. 'state', 'timekeeper') or ''), '')
end
