-- A rate limit, by the generic cell rate algorithm. All times are in microseconds.
--   state       hash: `paid`, the time up to which the starts so far have used the rate; `until`, the end of a
--               back-off; and `last`, which is 'thread' or 'call', for whoever started last
--   threads     sorted set: the waiting threads, by arrival
--   awake       sorted set: the waiting calls that do not sleep, by arrival. The sleeping ones are in a call line.
--   deadlines   sorted set: each of those two kinds, by when it loses its place unless it asks again
-- Nobody is handed a start in advance, as it might then be used late, in a bunch with others.
--include call_line

local function leave_rate(rate, name)
  if redis.call('ZREM', rate.deadlines, name) == 0 then return end
  redis.call('ZREM', rate.threads, name)
  redis.call('ZREM', rate.awake, name)
end

-- The keys are those four, and then a call line's.
local function open_rate(keys, arguments)
  local _, now = read_clock()
  local rate = {state = keys[1], threads = keys[2], awake = keys[3], deadlines = keys[4], now = now}
  open_call_line(rate, keys, 5, arguments)
  local state = redis.call('HMGET', rate.state, 'paid', 'until', 'last')
  rate.paid, rate.backs_off_until, rate.last = tonumber(state[1]) or now, tonumber(state[2]) or 0, state[3] or 'call'
  for _, name in ipairs(redis.call('ZRANGEBYSCORE', rate.deadlines, '-inf', digits(now), 'LIMIT', 0, 1000)) do
    leave_rate(rate, name)
  end
  return rate
end

local function save_rate(rate)
  redis.call('HSET', rate.state, 'paid', digits(rate.paid), 'until', digits(rate.backs_off_until), 'last', rate.last)
  redis.call('PEXPIREAT', rate.state, digits(math.max(rate.paid, rate.backs_off_until) / 1000 + rate.grace))
end

-- `line` is `rate.threads` or `rate.awake`. The waiter is expected back at the time `back_at`.
local function stand_in(rate, line, name, since, back_at)
  redis.call('ZADD', line, digits(since), name)
  redis.call('ZADD', rate.deadlines, digits(back_at + rate.grace * 1000), name)
  local last = digits(redis.call('ZRANGE', rate.deadlines, -1, -1, 'WITHSCORES')[2] / 1000 + 1)
  for _, key in ipairs({rate.threads, rate.awake, rate.deadlines}) do redis.call('PEXPIREAT', key, last) end
end

local function next_start(rate, interval, burst)
  return math.max(rate.paid - (burst - 1) * interval, rate.backs_off_until)
end

-- Return how many starts come before that of a 'thread' or a 'call' that arrived at `since`. The two kinds alternate.
local function count_ahead(rate, who, since)
  local before, own, others = '(' .. digits(since), nil, nil
  if who == 'thread' then
    own = redis.call('ZCOUNT', rate.threads, '-inf', before)
    others = redis.call('ZCARD', rate.awake) + redis.call('ZCARD', rate.calls)
  else
    own = redis.call('ZCOUNT', rate.awake, '-inf', before) + redis.call('ZCOUNT', rate.calls, '-inf', before)
    others = redis.call('ZCARD', rate.threads)
  end
  return own + math.min(others, own + (rate.last == who and 1 or 0))
end

-- Wake the calls whose turns are under 0.4 s away, so that each is in a worker by then. Return a call line's reply.
local function wake_in_time(rate, result)
  while true do
    local name, note, since = first_call(rate)
    if not name then return close_call_line(rate, result) end
    local first = math.max(next_start(rate, note.interval, note.burst), rate.now - (note.burst - 1) * note.interval)
    local turn = first + count_ahead(rate, 'call', since) * note.interval
    if turn > rate.now + 400000 or #rate.to_wake >= 200 then
      local lapse = tonumber(redis.call('ZRANGE', rate.deadlines, 0, 0, 'WITHSCORES')[2]) or math.huge
      return close_call_line(rate, result, (math.min(turn - 250000, lapse) - rate.now) / 1000)
    end
    remove_call(rate, name)
    stand_in(rate, rate.awake, name, since, math.max(turn, rate.now))
  end
end
