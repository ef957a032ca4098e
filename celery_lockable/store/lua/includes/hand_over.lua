-- Tell `waiter`, an entry of a line, that it has been given a permit. `wake` is its wake list.
local function hand_over(waiter, wake, fence, deadline)
  redis.call('RPUSH', wake, fence)
  redis.call('PEXPIREAT', wake, string.format('%d', deadline))
  -- This entry stands for the calls that wait: see permit_line.lua. A worker must now wake the first of them.
  local channel = string.match(waiter, '^calls %S+ (.*)$')
  if channel then redis.pcall('PUBLISH', channel, string.sub(wake, 1, -#':wake:calls' - 1)) end
end
