--library rate
-- A rate limit. Each start adds its cost to a debt, which leaks away at the rate. All times are in microseconds.
--   state       hash: `paid`, the time at which the debt will be gone, and its `lows`; `interval`, the time for one
--               unit, and `burst`; `until`, the end of a back-off; `last`, which is 'thread' or 'call', for whoever
--               started last; `calls`, the time until which calls are known to wait, and `calls_cost`
--   threads     sorted set: the waiting threads, by arrival. Each is "<token> <cost>".
--   deadlines   sorted set: the same threads, by when each loses its place unless it asks again
--   override    see the library of that name
-- Nobody is handed a start in advance, as it might then be used late, in a bunch with others.
--include clock
--include even_if_full
--include override
local MOST_LOWS = 24

local function leave_rate(rate, name)
  if redis.call('ZREM', rate.deadlines, name) == 1 then redis.call('ZREM', rate.threads, name) end
end

-- Return the keys of the rate whose keys begin with `start`, in the order of RateKeys in keys.py.
local function rate_keys(start)
  return {start .. 'state', start .. 'threads', start .. 'deadlines', start .. 'override'}
end

local function read_rate(keys, time)
  local saved = redis.call('HMGET', keys[1], 'paid', 'until', 'last', 'interval', 'burst', 'calls', 'calls_cost', 'lows')
  return {state = keys[1], threads = keys[2], deadlines = keys[3], override_key = keys[4], override = read_override(keys[4]),
    now = time, paid = tonumber(saved[1]) or time, backs_off_until = tonumber(saved[2]) or 0, last = saved[3] or 'call',
    interval = tonumber(saved[4]), burst = tonumber(saved[5]), calls_until = tonumber(saved[6]) or 0,
    calls_cost = tonumber(saved[7]) or 1, lows = cjson.decode(saved[8] or '[]')}
end

-- Read the rate, and take the threads that have stopped asking out of its line.
local function open_rate(keys, time)
  local rate = read_rate(keys, time)
  for _, name in ipairs(redis.call('ZRANGEBYSCORE', rate.deadlines, '-inf', digits(time), 'LIMIT', 0, 1000)) do
    leave_rate(rate, name)
  end
  return rate
end

-- Give the rate the code's value, or the override if there is one. The debt keeps its units, so the new value applies at
-- once. A debt in unknown units is at most one burst.
local function set_rate(rate, interval, burst)
  local override, owed = rate.override, math.max(rate.paid - rate.now, 0)
  if override then
    interval, burst = override.value > 0 and override.value or rate.interval or interval, override.burst or burst
  end
  if interval ~= rate.interval and owed > 0 then
    rate.paid = rate.now + (rate.interval and owed * interval / rate.interval or math.min(owed, burst * interval))
  end
  if rate.interval and (interval ~= rate.interval or burst ~= rate.burst) then rate.has_changed = true end
  rate.interval, rate.burst = interval, burst
end

-- As `set_rate`, for the newest value that a thread or a new call has brought.
local function take_codes_value(rate, interval, burst)
  note_codes_value(rate.override_key, rate.override, interval, burst)
  set_rate(rate, interval, burst)
end

local function save_rate(rate)
  rate.paid = math.min(math.ceil(rate.paid), rate.now + 3.2e15)  -- a hundred years, which keeps the number exact
  local last = math.max(rate.paid, rate.backs_off_until, rate.calls_until)
  redis.call('HSET', rate.state, 'paid', digits(rate.paid), 'until', digits(rate.backs_off_until), 'last', rate.last,
    'calls', digits(rate.calls_until), 'calls_cost', rate.calls_cost, 'lows', cjson.encode(rate.lows))
  if rate.interval then
    redis.call('HSET', rate.state, 'interval', string.format('%.14g', rate.interval), 'burst', digits(rate.burst))
  end
  redis.call('PEXPIREAT', rate.state, digits(last / 1000 + 1000))
end

local function cost_of_thread(name)
  return tonumber(string.match(name or '', ' (.+)')) or 1
end

-- Return when the rate has room for `cost` units. A cost above the burst has room once the whole burst is free.
local function next_start(rate, cost)
  if rate.override and rate.override.value == 0 then return math.huge end
  return math.max(rate.paid - math.max(rate.burst - cost, 0) * rate.interval, rate.backs_off_until)
end

-- Return how much longer a start of `cost` must wait, to leave room for `count` starts of `others_cost` each. Nothing is
-- reserved for those, so a dead waiter stops nobody. A larger one gets 50 ms more, or small starts could starve it.
local function time_for_others(rate, cost, count, others_cost)
  if count == 0 then return 0 end
  return count * math.min(others_cost, rate.burst) * rate.interval + (others_cost > cost and 50000 or 0)
end

local function units_owed(rate)
  return math.max(rate.paid - rate.now, 0) / rate.interval
end

-- Note that the debt was as low as `units` at the time `ms`. The `lows` are such pairs, each later and higher than the
-- one before. So the first low after any time is the lowest that the debt has been since then.
local function note_low(lows, ms, units)
  while lows[1] and lows[#lows][2] >= units do lows[#lows] = nil end
  if lows[1] and lows[#lows][1] >= ms then return end
  lows[#lows + 1] = {ms, units}
  if #lows <= MOST_LOWS then return end
  -- Join the two that are closest. The result is too low for one of them, which can only make a refund smaller.
  local closest = 2
  for i = 3, #lows do
    if lows[i][2] - lows[i - 1][2] < lows[closest][2] - lows[closest - 1][2] then closest = i end
  end
  lows[closest][2] = lows[closest - 1][2]
  table.remove(lows, closest - 1)
end

local function add_debt(rate, units, earliest)
  note_low(rate.lows, math.floor(rate.now / 1000), units_owed(rate))
  rate.paid = math.ceil(math.max(rate.paid, earliest) + units * rate.interval)
end

-- Add one start to the debt. A waiter always comes a moment after its time. If that is under 10 ms, the next waiter's
-- time does not slip with it.
local function count_start(rate, who, cost, has_waited)
  add_debt(rate, cost, rate.now - (has_waited and 10000 or 0))
  rate.last = who
end

-- Correct the cost of a start that was counted at `started_ms`, by `units` up or down. A refund leaves the debt as it
-- would be had the estimate been right. If the debt has since been as low as 30, all but 30 of that start's units have
-- leaked away, and later starts have used their room. So at most 30 are given back.
local function correct_cost(rate, units, started_ms)
  if units > 0 then return add_debt(rate, units, rate.now) end
  local refund, lows = math.min(-units, units_owed(rate)), {}
  for _, low in ipairs(rate.lows) do
    if low[1] > started_ms then refund = math.min(refund, low[2]) end
  end
  for _, low in ipairs(rate.lows) do note_low(lows, low[1], low[1] > started_ms and low[2] - refund or low[2]) end
  rate.paid, rate.lows = rate.paid - refund * rate.interval, lows
end


--script rate/take
-- Count one start for the thread `name`. If it must wait, it stands in line, and asks again when it is told to, or
-- after `patience_ms`. With 0 for that, it does not wait. `since` is its arrival, or 0 for now.
-- Returns {the microseconds to wait, its arrival}, or else the time in ms at which the start was counted.
--include rate
local keys, threads, deadlines = KEYS, KEYS[2], KEYS[3]
local name, since, interval, burst, patience_ms = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])

local now_ms, now = read_clock()
even_if_full(deadlines)
local rate, cost = open_rate(keys, now), cost_of_thread(name)
take_codes_value(rate, interval, burst)
if since == 0 then since = now end

-- Threads and calls take turns. Each thread ahead is taken to cost as much as the first.
local ahead = redis.call('ZCOUNT', threads, '-inf', '(' .. digits(since))
local calls_ahead = rate.calls_until > now and ahead + (rate.last == 'thread' and 1 or 0) or 0
local first_cost = ahead > 0 and cost_of_thread(redis.call('ZRANGE', threads, 0, 0)[1]) or 0
local wait = next_start(rate, cost) - now + time_for_others(rate, cost, ahead, first_cost)
  + time_for_others(rate, cost, calls_ahead, rate.calls_cost)
if wait <= 0 then
  count_start(rate, 'thread', cost, redis.call('ZSCORE', deadlines, name))
  leave_rate(rate, name)
  save_rate(rate)
  return now_ms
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
