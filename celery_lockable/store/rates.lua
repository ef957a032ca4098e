--library rate
-- A rate limit. Each start adds one unit to a debt, which leaks away at the rate. All times are in microseconds.
--   state       hash: `paid`, the time at which the debt will be gone; `interval` and `burst`, the rate's newest value;
--               `until`, the end of a back-off; `last`, which is 'thread' or 'call', for whoever started last; and
--               `calls`, the time until which calls are known to wait
--   threads     sorted set: the waiting threads, by arrival
--   deadlines   sorted set: the same threads, by when each loses its place unless it asks again
-- Nobody is handed a start in advance, as it might then be used late, in a bunch with others.
--include clock
--include even_if_full
local function leave_rate(rate, name)
  if redis.call('ZREM', rate.deadlines, name) == 1 then redis.call('ZREM', rate.threads, name) end
end

local function open_rate(state, threads, deadlines, time)
  local saved = redis.call('HMGET', state, 'paid', 'until', 'last', 'interval', 'burst', 'calls')
  local rate = {state = state, threads = threads, deadlines = deadlines, now = time, paid = tonumber(saved[1]) or time,
    backs_off_until = tonumber(saved[2]) or 0, last = saved[3] or 'call', interval = tonumber(saved[4]),
    burst = tonumber(saved[5]), calls_until = tonumber(saved[6]) or 0}
  for _, name in ipairs(redis.call('ZRANGEBYSCORE', deadlines, '-inf', digits(time), 'LIMIT', 0, 1000)) do
    leave_rate(rate, name)
  end
  return rate
end

-- Change the rate's value. The debt keeps its units, so the new value applies at once. A debt in unknown units is at
-- most one burst.
local function set_rate(rate, interval, burst)
  local owed = math.max(rate.paid - rate.now, 0)
  if interval ~= rate.interval and owed > 0 then
    rate.paid = rate.now + (rate.interval and owed * interval / rate.interval or math.min(owed, burst * interval))
  end
  rate.interval, rate.burst = interval, burst
end

local function save_rate(rate)
  local last = math.max(rate.paid, rate.backs_off_until, rate.calls_until)
  redis.call('HSET', rate.state, 'paid', digits(rate.paid), 'until', digits(rate.backs_off_until), 'last', rate.last,
    'calls', digits(rate.calls_until))
  if rate.interval then redis.call('HSET', rate.state, 'interval', digits(rate.interval), 'burst', digits(rate.burst)) end
  redis.call('PEXPIREAT', rate.state, digits(last / 1000 + 1000))
end

local function next_start(rate)
  return math.max(rate.paid - (rate.burst - 1) * rate.interval, rate.backs_off_until)
end

-- Add one start to the debt. A waiter always comes a moment after its time. If that is under 10 ms, the next waiter's
-- time does not slip with it.
local function count_start(rate, who, has_waited)
  rate.paid, rate.last = math.max(rate.paid, rate.now - (has_waited and 10000 or 0)) + rate.interval, who
end


--script rate/take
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


--script rate/leave
-- Take the thread `name` out of the line. Returns nil.
--include rate
local rate, name = {threads = KEYS[2], deadlines = KEYS[3]}, ARGV[1]

leave_rate(rate, name)
