-- Shared: a semaphore. Its holders are a lease set. Each waiter is an entry, "<token> <limit> <host>", in two
-- sorted sets: `waiters`, by deadline, and `line`, by arrival.
-- KEYS: leases, records, waiters, line, the caller's wake list[, other waiters' wake lists]
-- ARGV: the caller's entry, ...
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

local function wake_list(holder)
  return string.sub(wake, 1, -#token - 1) .. holder
end

-- `serve` pushes to the wake lists of other waiters, which the caller cannot know in advance. If one of them is not
-- in KEYS, return the reply that makes Server.run repeat the script with them. Call it after `remove_lapsed`.
local function ask_for_wake_lists(caller_leaves)
  local taken = redis.call('ZCARD', leases)
  if caller_leaves and redis.call('ZSCORE', leases, token) then taken = taken - 1 end
  local declared, missing = {}, false
  for n = 5, #KEYS do declared[KEYS[n]] = true end
  local rank = 0
  while true do
    local waiter = redis.call('ZRANGE', line, rank, rank)[1]
    if not waiter then break end
    if not (caller_leaves and waiter == entry) and redis.call('ZSCORE', waiters, waiter) then
      local holder, limit = string.match(waiter, '^(%S+) (%d+)')
      if taken >= tonumber(limit) then break end
      taken, missing = taken + 1, missing or not declared[wake_list(holder)]
    end
    rank = rank + 1
  end
  if not missing then return end
  -- Ask for a few more, as other holders may serve the first ones before the caller is back.
  local reply = {'declare these keys'}
  for n, waiter in ipairs(redis.call('ZRANGE', line, 0, rank + 15)) do
    reply[n + 1] = wake_list(string.match(waiter, '^%S+'))
  end
  return reply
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
      local theirs = wake_list(holder)
      redis.call('RPUSH', theirs, fence)
      redis.call('PEXPIREAT', theirs, digits(deadline))
    end
    leave_line(first)
  end
end
