-- Let nothing start under the rate `name` for `ms`, unless it backs off for longer already. Without `ms`, end that.
-- Returns as `close` does. The `status` is 'changed' or 'same'.
--include scheduler_close
local name, ms = args.name, args.ms

even_if_full(base .. 'timers')
local start = args.limits .. '{rate:' .. name .. '}:'
local rate = open_rate(start .. 'state', start .. 'threads', start .. 'deadlines', micros)
local was_backing_off = rate.backs_off_until > micros
rate.backs_off_until = ms and math.max(rate.backs_off_until, micros + ms * 1000) or 0
if ms or was_backing_off then save_rate(rate) end

-- Operators find the rates that back off in this set.
local listed = base .. 'back-offs'
redis.call('ZADD', listed, digits(rate.backs_off_until / 1000), name)
redis.call('ZREMRANGEBYSCORE', listed, '-inf', digits(now))
local last = redis.call('ZRANGE', listed, -1, -1, 'WITHSCORES')[2]
if last then redis.call('PEXPIREAT', listed, digits(tonumber(last))) end

local limit = open('limits', 'rate:' .. name)
if limit and limit.need then look_again(limit.need) end
finish_pending_work()
return close({status = (ms or was_backing_off) and 'changed' or 'same'})
