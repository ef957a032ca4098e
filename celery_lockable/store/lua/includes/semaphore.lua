-- A semaphore's holders are a lease set. Each waiter is an entry, "<token> <limit> <host>", in two sorted sets:
-- `waiters`, by deadline, and `line`, by arrival. A waiter blocks on its own wake list until its fence arrives there.
-- In a read-write lock the limit is the word "read" or "write", which a holder's record keeps as its `state`.
--include lease_set
--include hand_over

-- `keys` are those of SemaphoreKeys in keys.py, and then the wake lists of any other waiters. `entry` is the caller's.
local function open_semaphore(keys, entry)
  local now, micros = read_clock()
  return {leases = keys[1], records = keys[2], waiters = keys[3], line = keys[4], wake = keys[5], declared = keys,
    entry = entry, token = string.match(entry, '^%S+'), now = now, micros = micros}
end

local function leave_line(semaphore, waiter)
  redis.call('ZREM', semaphore.waiters, waiter)
  redis.call('ZREM', semaphore.line, waiter)
end

local function remove_lapsed(semaphore)
  local now = digits(semaphore.now)
  for _, holder in ipairs(redis.call('ZRANGEBYSCORE', semaphore.leases, '-inf', now)) do
    remove_lease(semaphore, holder)
  end
  for _, waiter in ipairs(redis.call('ZRANGEBYSCORE', semaphore.waiters, '-inf', now)) do
    leave_line(semaphore, waiter)
  end
end

-- Whether a caller with this limit fits beside `taken` holders. `last_in` is the limit of one who is about to hold.
local function has_room(set, limit, taken, last_in)
  if taken == 0 then return true end
  if limit ~= 'read' then return taken < (tonumber(limit) or 1) end
  if last_in then return last_in == 'read' end
  -- A writer is always alone, so any one holder tells which side has the lock.
  local record = redis.call('HGET', set.records, redis.call('ZRANGE', set.leases, -1, -1)[1])
  return record and cjson.decode(record).state == 'read'
end

-- Give `waiter` a permit if its own limit allows. Return its fence and token. Only a call has an `arrival`.
local function grant(semaphore, waiter, deadline, arrival)
  local holder, limit, host = string.match(waiter, '^(%S+) (%S+) (.*)$')
  if not has_room(semaphore, limit, redis.call('ZCARD', semaphore.leases)) then return end
  local fence = next_fence(semaphore.records, semaphore.micros)
  local side = not tonumber(limit) and limit or nil
  local record = {host = host, since = semaphore.now, fence = fence, state = side, arrival = arrival}
  put_lease(semaphore, holder, record, deadline)
  return fence, holder
end

local function wake_list(semaphore, token)
  return string.sub(semaphore.wake, 1, -#semaphore.token - 1) .. token
end

-- `serve_line` pushes to the wake lists of other waiters, which the caller cannot know in advance. If one of them was
-- not declared, return the reply that makes the executor repeat the script with them. Call it after `remove_lapsed`.
local function ask_for_wake_lists(semaphore, caller_leaves)
  local taken = redis.call('ZCARD', semaphore.leases)
  if caller_leaves and redis.call('ZSCORE', semaphore.leases, semaphore.token) then taken = taken - 1 end
  local declared, missing, rank, last_in = {}, false, 0, nil
  for n = 5, #semaphore.declared do declared[semaphore.declared[n]] = true end
  while true do
    local waiter = redis.call('ZRANGE', semaphore.line, rank, rank)[1]
    if not waiter then break end
    if not (caller_leaves and waiter == semaphore.entry) and redis.call('ZSCORE', semaphore.waiters, waiter) then
      local token, limit = string.match(waiter, '^(%S+) (%S+)')
      if not has_room(semaphore, limit, taken, last_in) then break end
      taken, last_in, missing = taken + 1, limit, missing or not declared[wake_list(semaphore, token)]
    end
    rank = rank + 1
  end
  if not missing then return end
  -- Ask for a few more, as other holders may serve the first ones before the caller is back.
  local reply = {'declare these keys'}
  for n, waiter in ipairs(redis.call('ZRANGE', semaphore.line, 0, rank + 15)) do
    reply[n + 1] = wake_list(semaphore, string.match(waiter, '^%S+'))
  end
  return reply
end

-- A waiter whose token ends in "+" is also told the token behind it. Its release can then declare that wake list at
-- once, which saves a round trip. Other waiters, such as version 0.1's, can read only a fence.
local function wake_message(token, fence, behind)
  return behind and string.sub(token, -1) == '+' and fence .. ' ' .. string.match(behind, '^%S+') or fence
end

-- Hand each free permit to the first in line, so that no newcomer can take it. Return true if anyone still waits.
-- The permit gets the waiter's own deadline, so however many waiters have died, all lapse within one lease.
local function serve_line(semaphore)
  while true do
    local first, second = unpack(redis.call('ZRANGE', semaphore.line, 0, 1))
    if not first then return false end
    -- There is no deadline if Redis has evicted `waiters`. The waiter then comes back when it next asks.
    local deadline = tonumber(redis.call('ZSCORE', semaphore.waiters, first))
    if deadline then
      local fence, token = grant(semaphore, first, deadline)
      if not fence then return true end
      hand_over(first, wake_list(semaphore, token), wake_message(token, fence, second), deadline)
    end
    leave_line(semaphore, first)
  end
end
