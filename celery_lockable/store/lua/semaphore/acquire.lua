-- Take a permit for `hold_ms`, or else stand in line for `wait_ms`, which is 0 to try only once. A waiter asks
-- again before that time is up, with the `turn` from its last reply.
-- Returns the fence; or {turn, ms until a holder or a waiter could lapse}; or nil if it tried once and failed.
local keys, leases, records, waiters, line, wake = KEYS, unpack(KEYS, 1, 5)
local entry, hold_ms, wait_ms, turn = unpack(ARGV)

-- Nobody is here: do what `grant` and `set_expiry` would, in the fewest commands and before any function is defined.
if redis.call('EXISTS', leases, records, line) == 0 then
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
  if record and redis.call('ZSCORE', leases, token) then
    redis.call('ZADD', leases, digits(now + hold_ms), token)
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

local fence = take_permit()
close_lease_set(semaphore)
if fence or wait_ms == '0' then return fence end

local earlier_turn = tonumber(redis.call('ZSCORE', line, entry))
turn = turn or digits(earlier_turn or math.max((score(line, -1) or 0) + 1, semaphore.micros))
stand_in_line()
-- PEXPIREAT goes by the real clock, which is ahead of `now`, so it may have deleted either set: look again at once.
return {turn, math.min(score(leases, 0) or now, score(waiters, 0) or now) - now}
