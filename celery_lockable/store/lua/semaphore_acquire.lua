-- Take a place, or join the line, or renew the caller's entry in it.
-- ARGV: token, entry, ms to hold, ms to stay in line (0 to try once), the turn from an earlier reply or ""
-- Result: the fence; or {turn, ms until a holder or waiter could lapse}; or nil when trying once
--include semaphore_shared
local deadline = now + ARGV[3]
local fence

local function score(key, rank)
  return tonumber(redis.call('ZRANGE', key, rank, rank, 'WITHSCORES')[2])
end

local function settle()
  remove_lapsed()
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
  redis.call('ZADD', waiters, digits(now + ARGV[4]), entry)
  local last = digits(score(waiters, -1))
  redis.call('PEXPIREAT', line, last)
  redis.call('PEXPIREAT', waiters, last)
end

-- A waiter that lapsed, or that Redis forgot, gets its old turn back.
local turn = ARGV[5]
if turn ~= '' and not redis.call('ZSCORE', leases, token) then stand_in_line(turn) end

if redis.call('EXISTS', leases, line) == 0 then fence = grant(entry, deadline) else fence = settle() end
expire()
if fence or ARGV[4] == '0' then return fence end

if turn == '' then turn = digits(math.max((score(line, -1) or 0) + 1, time[1] * 1000000 + time[2])) end
stand_in_line(turn)
return {turn, math.min(score(leases, 0), score(waiters, 0)) - now}
