-- Count one start for the thread `name`. If it must wait, it stands in line, and asks again when it is told to, or
-- after `patience_ms`. With 0 for that, it does not wait. `since` is its arrival, or 0 for now.
-- Returns {the microseconds to wait, its arrival}, or nil if the start is counted.
--include rate
local state, threads, deadlines = unpack(KEYS)
local name, since, interval, burst, patience_ms = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])

local _, now = read_clock()
even_if_full(deadlines)
local rate = open_rate(state, threads, deadlines, now)
set_rate(rate, interval, burst)
if since == 0 then since = now end

-- Threads and calls take turns. Each waiter ahead has one interval in which to come, so a dead one stops nobody.
local ahead = redis.call('ZCOUNT', threads, '-inf', '(' .. digits(since))
if rate.calls_until > now then ahead = 2 * ahead + (rate.last == 'thread' and 1 or 0) end
local wait = next_start(rate) + ahead * interval - now
if wait <= 0 then
  count_start(rate, 'thread', redis.call('ZSCORE', deadlines, name))
  leave_rate(rate, name)
  save_rate(rate)
  return false
end

if patience_ms == 0 then
  leave_rate(rate, name)
else
  redis.call('ZADD', threads, digits(since), name)
  redis.call('ZADD', deadlines, digits(now + math.min(wait, patience_ms * 1000) + 1000000), name)
  local last = digits(redis.call('ZRANGE', deadlines, -1, -1, 'WITHSCORES')[2] / 1000 + 1)
  redis.call('PEXPIREAT', threads, last)
  redis.call('PEXPIREAT', deadlines, last)
end
return {math.ceil(math.min(wait, 2 ^ 53)), since}
