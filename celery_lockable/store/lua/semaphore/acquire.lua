-- Take a place, or join the line, or renew the caller's entry in it.
-- ARGV: entry, ms to hold, ms to stay in line (0 to try once)[, the turn from an earlier reply]
-- Result: the fence; or {turn, ms until a holder or waiter could lapse}; or nil when trying once

-- Nobody is here: what `grant` and `expire` would do, in the fewest commands.
if redis.call('EXISTS', KEYS[1], KEYS[2], KEYS[4]) == 0 then
  local time = redis.call('TIME')
  local token, host = string.match(ARGV[1], '^(%S+) %d+ (.*)$')
  local fence = time[1] .. string.sub('00000' .. time[2], -6)
  local since = string.sub(fence, 1, -4)
  local deadline = string.format('%d', since + ARGV[2])
  local record = '{"host":' .. cjson.encode(host) .. ',"since":' .. since .. ',"fence":"' .. fence .. '"}'
  redis.call('HSET', KEYS[2], token, record, 'fence', fence)
  redis.call('ZADD', KEYS[1], deadline, token)
  redis.call('PEXPIREAT', KEYS[1], deadline)
  redis.call('PEXPIREAT', KEYS[2], deadline)
  return fence
end

--include semaphore
local deadline = now + ARGV[2]

local function score(key, rank)
  return tonumber(redis.call('ZRANGE', key, rank, rank, 'WITHSCORES')[2])
end

local function settle()
  local others_wait = serve()
  local record = redis.call('HGET', records, token)
  if record and redis.call('ZSCORE', leases, token) then
    redis.call('ZADD', leases, digits(deadline), token)
    redis.call('DEL', wake)
    return cjson.decode(record).fence
  end
  return not others_wait and grant(entry, deadline)
end

local function stand_in_line(turn)
  redis.call('ZADD', line, turn, entry)
  redis.call('ZADD', waiters, digits(now + ARGV[3]), entry)
  local last = digits(score(waiters, -1))
  redis.call('PEXPIREAT', line, last)
  redis.call('PEXPIREAT', waiters, last)
end

-- A waiter that lapsed, or that Redis forgot, gets its old turn back.
local turn = ARGV[4]
if turn and not redis.call('ZSCORE', leases, token) then stand_in_line(turn) end

remove_lapsed()
local request = ask_for_wake_lists(false)
if request then return request end

local fence = settle()
expire()
if fence or ARGV[3] == '0' then return fence end

turn = turn or digits(math.max((score(line, -1) or 0) + 1, time[1] * 1000000 + time[2]))
stand_in_line(turn)
-- PEXPIREAT goes by the real clock, which is ahead of `now`, so it may have deleted either set: look again at once.
return {turn, math.min(score(leases, 0) or now, score(waiters, 0) or now) - now}
