-- Shared: a semaphore. Its holders are a lease set. Each waiter is an entry, "<token> <limit> <host>", in two
-- sorted sets: `waiters`, by deadline, and `line`, by arrival.
-- KEYS: leases, records, waiters, line, the caller's wake list   ARGV: the caller's entry, ...
--include lease_set
local waiters, line, wake = KEYS[3], KEYS[4], KEYS[5]
local entry = ARGV[1]
local token = string.match(entry, '^%S+')

local function leave_line(waiter)
  redis.call('ZREM', waiters, waiter)
  redis.call('ZREM', line, waiter)
end

local function remove_lapsed()
  for _, holder in ipairs(redis.call('ZRANGEBYSCORE', leases, '-inf', digits(now))) do remove(holder) end
  for _, waiter in ipairs(redis.call('ZRANGEBYSCORE', waiters, '-inf', digits(now))) do leave_line(waiter) end
end

-- Give `waiter` a place if its own limit allows. Return its fence and token.
local function grant(waiter, deadline)
  local holder, limit, host = string.match(waiter, '^(%S+) (%d+) (.*)$')
  if redis.call('ZCARD', leases) >= tonumber(limit) then return end
  local fence = next_fence(records)
  put(holder, {host = host, since = now, fence = fence}, deadline)
  return fence, holder
end

-- Hand each free place to the first in line, so that no newcomer can take it. A waiter brings its deadline
-- along: however many have died in the line, they have all lapsed within one lease.
-- Return true if anyone is still waiting.
local function serve()
  while true do
    local first = redis.call('ZRANGE', line, 0, 0)[1]
    if not first then return false end
    local deadline = tonumber(redis.call('ZSCORE', waiters, first))
    if deadline then  -- else Redis evicted `waiters`; the entry returns with its next renewal
      local fence, holder = grant(first, deadline)
      if not fence then return true end
      local theirs = string.sub(wake, 1, -#token - 1) .. holder
      redis.call('RPUSH', theirs, fence)
      redis.call('PEXPIREAT', theirs, digits(deadline))
    end
    leave_line(first)
  end
end
