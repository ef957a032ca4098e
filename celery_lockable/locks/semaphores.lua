--library semaphore
-- A semaphore's holders are a lease set. Each waiter is an entry, "<token> <limit> <host>", in two sorted sets:
-- `waiters`, by deadline, and `line`, by arrival. A waiter blocks on its own wake list until its fence arrives there.
-- In a read-write lock the limit is the word "read" or "write", which a holder's record keeps as its `state`.
--include lease_set
--include hand_over
--include override

-- Gather a semaphore's keys, the clock and the caller's `entry`. `keys` are those of SemaphoreKeys in keys.py, and then
-- the wake lists of any other waiters.
local function open_semaphore(keys, entry)
  local now, micros = read_clock()
  return {leases = keys[1], records = keys[2], waiters = keys[3], line = keys[4], wake = keys[6], declared = keys,
    override = read_override(keys[5]), entry = entry, token = string.match(entry, '^%S+'), now = now, micros = micros}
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
  if set.override then return taken < set.override.value end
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

-- Return a reply that asks for more keys, if `serve_line` would push to a wake list that was not declared. The caller
-- cannot know other waiters' lists in advance, so Server.send_all repeats the script with them. Call this after
-- `remove_lapsed`.
local function ask_for_wake_lists(semaphore, caller_leaves)
  local taken = redis.call('ZCARD', semaphore.leases)
  if caller_leaves and redis.call('ZSCORE', semaphore.leases, semaphore.token) then taken = taken - 1 end
  local declared, missing, rank, last_in = {}, false, 0, nil
  for n = 6, #semaphore.declared do declared[semaphore.declared[n]] = true end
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

-- Return what to push to a waiter's wake list: its fence. A waiter whose token ends in "+" is also told the token
-- behind it. Its release can then declare that wake list at once, which saves a round trip. Other waiters, such as
-- the scheduler, get only the fence.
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


--library hand_over
-- Tell `waiter`, an entry of a line, that it has been given a permit. `wake` is its wake list.
local function hand_over(waiter, wake, fence, deadline)
  redis.call('RPUSH', wake, fence)
  redis.call('PEXPIREAT', wake, string.format('%d', deadline))
  -- This entry stands for the calls that wait, so the scheduler must now look at the limit: see its limits.lua.
  local address = string.match(waiter, '^calls %S+ (%[.*)$')
  if not address then return end
  local scheduler, limit = unpack(cjson.decode(address))
  redis.call('ZADD', scheduler .. 'timers', 0, 'L' .. limit)
  redis.pcall('PUBLISH', scheduler .. 'wake:' .. (redis.call('HGET', scheduler .. 'state', 'timekeeper') or ''), '')
end


--script semaphore/acquire
-- Take a permit for `hold_ms`, or else stand in line for `wait_ms`, which is 0 to try only once. A waiter asks
-- again before that time is up, with the `turn` from its last reply.
-- Returns the fence; or {turn, ms until a holder or a waiter could lapse}; or nil if it tried once and failed.
local keys, leases, records, waiters, line, override, wake = KEYS, unpack(KEYS, 1, 6)
local entry, hold_ms, wait_ms, turn = unpack(ARGV)

-- Nobody is here: do what `grant` and `set_expiry` would, in the fewest commands and before any function is defined.
if redis.call('EXISTS', leases, records, line, override) == 0 then
  local time = redis.call('TIME')
  local token, limit, host = string.match(entry, '^(%S+) (%S+) (.*)$')
  local fence = time[1] .. string.sub('00000' .. time[2], -6)
  local since = string.sub(fence, 1, -4)
  local deadline = string.format('%d', since + hold_ms)
  local ending = tonumber(limit) and '"}' or '","state":"' .. limit .. '"}'
  local record = '{"host":' .. cjson.encode(host) .. ',"since":' .. since .. ',"fence":"' .. fence .. ending
  redis.call('HSET', records, token, record, 'fence', fence)
  redis.call('ZADD', leases, deadline, token)
  redis.call('PEXPIREAT', leases, deadline)
  redis.call('PEXPIREAT', records, deadline)
  return fence
end

--include semaphore
local semaphore = open_semaphore(keys, entry)
local token, now = semaphore.token, semaphore.now

local function score(key, rank)
  return tonumber(redis.call('ZRANGE', key, rank, rank, 'WITHSCORES')[2])
end

-- Return the caller's fence, if it has been handed a permit or one is left when the line has been served.
local function take_permit()
  local others_wait = serve_line(semaphore)
  local record = redis.call('HGET', records, token)
  local deadline = record and tonumber(redis.call('ZSCORE', leases, token))
  if deadline then
    -- This may be a slow copy of the command, and the holder may have extended its lease since.
    redis.call('ZADD', leases, digits(math.max(deadline, now + hold_ms)), token)
    redis.call('DEL', wake)
    return cjson.decode(record).fence
  end
  return not others_wait and grant(semaphore, entry, now + hold_ms)
end

local function stand_in_line()
  redis.call('ZADD', line, turn, entry)
  redis.call('ZADD', waiters, digits(now + wait_ms), entry)
  local last = digits(score(waiters, -1))
  redis.call('PEXPIREAT', line, last)
  redis.call('PEXPIREAT', waiters, last)
end

-- A waiter that lapsed, or that Redis forgot, gets its old turn back.
if turn and not redis.call('ZSCORE', leases, token) then stand_in_line() end

remove_lapsed(semaphore)
local request = ask_for_wake_lists(semaphore, false)
if request then return request end

note_codes_value(override, semaphore.override, tonumber(string.match(entry, ' (%S+)')))
local fence = take_permit()
close_lease_set(semaphore)
if fence or wait_ms == '0' then return fence end

local earlier_turn = tonumber(redis.call('ZSCORE', line, entry))
turn = turn or digits(earlier_turn or math.max((score(line, -1) or 0) + 1, semaphore.micros))
stand_in_line()
-- PEXPIREAT goes by the real clock, which is ahead of `now`, so it may have deleted either set: look again at once.
local is_stopped = semaphore.override and semaphore.override.value == 0
return {turn, math.min(score(leases, 0) or is_stopped and math.huge or now, score(waiters, 0) or now) - now}


--script semaphore/release
-- Give up the caller's permit, or its turn, and serve the line. Returns 1 if its permit had not lapsed, else 0.
local keys, leases, records, waiters, line, wake, next_wake = KEYS, KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[6], KEYS[7]
local entry = ARGV[1]

-- A caller that holds alone has not lapsed, or the keys would have expired with its lease.
local holders = redis.call('ZRANGE', leases, '0', '1')
local holds_alone = #holders == 1 and holders[1] == string.match(entry, '^%S+')
local first, second = unpack(redis.call('ZRANGE', line, '0', '1'))
if holds_alone and not first then
  redis.call('DEL', leases, records, wake)
  return 1
end

--include semaphore
local semaphore = open_semaphore(keys, entry)

-- The usual hand-over of a lock, in half the commands: there is room for the first in line alone, whose wake list is
-- already declared. Return whether that was so.
local function hand_to_first()
  local token, limit = string.match(first, '^(%S+) (%S+)')
  if semaphore.override or next_wake ~= wake_list(semaphore, token) then return false end
  if second and has_room(semaphore, string.match(second, '^%S+ (%S+)'), 1, limit) then return false end
  local deadline = tonumber(redis.call('ZSCORE', waiters, first))
  if not deadline or deadline <= semaphore.now then return false end
  redis.call('DEL', leases, wake)
  redis.call('HDEL', records, semaphore.token)
  hand_over(first, next_wake, wake_message(token, grant(semaphore, first, deadline), second), deadline)
  leave_line(semaphore, first)
  redis.call('PEXPIREAT', leases, digits(deadline))
  redis.call('PEXPIREAT', records, digits(deadline))
  return true
end

if holds_alone and hand_to_first() then return 1 end

remove_lapsed(semaphore)
local request = ask_for_wake_lists(semaphore, true)
if request then return request end

local held = redis.call('ZSCORE', leases, semaphore.token)
remove_lease(semaphore, semaphore.token)
redis.call('DEL', wake)
leave_line(semaphore, entry)
serve_line(semaphore)
close_lease_set(semaphore)
return held and 1 or 0


--script semaphore/is_full
-- Returns 1 if the holders that have not lapsed leave no room for a caller with this limit, else 0.
--include semaphore
local set, limit = {leases = KEYS[1], records = KEYS[2], override = read_override(KEYS[5])}, ARGV[1]

local taken = redis.call('ZCOUNT', set.leases, digits(read_clock() + 1), '+inf')
return has_room(set, limit, taken) and 0 or 1


--script semaphore/interrupt
-- End the BLPOP of one process's listener, so that it sends another with more lists: see asyncio_waiters.py.
-- Returns nil.
local interrupts, seconds = KEYS[1], ARGV[1]

redis.call('RPUSH', interrupts, 0)
redis.call('EXPIRE', interrupts, seconds)
