-- Tell `waiter`, an entry of a line, that it has been given a permit. `wake` is its wake list.
local function hand_over(waiter, wake, fence, deadline)
  redis.call('RPUSH', wake, fence)
  redis.call('PEXPIREAT', wake, string.format('%d', deadline))
end
