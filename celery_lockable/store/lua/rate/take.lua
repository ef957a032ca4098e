-- Count one start for the 'thread' or 'call' `name`. If it must wait, it stands in line, and asks again when it is told
-- to, or after `patience_ms`. With 0 for that, it does not wait. `since` is its arrival, or 0 for now.
-- Returns {the microseconds to wait, its arrival, 1 during a back-off}, or {0, `paid` before, `paid` after,
-- 1 if nobody waits but a note is left in `waking`}.
--include rate
local rate = open_rate(KEYS, ARGV)
local who, name, since = ARGV[3], ARGV[4], tonumber(ARGV[5])
local interval, burst, patience_ms = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])

-- A waiter always comes a moment after its time. If that is under 10 ms, the next one's time does not slip with it.
local slack, ahead = 0, 0
if since == 0 then since = rate.now end
if redis.call('EXISTS', rate.deadlines, rate.calls) > 0 then
  remove_call(rate, name)
  slack, ahead = redis.call('ZSCORE', rate.deadlines, name) and 10000 or 0, count_ahead(rate, who, since)
end

-- Each waiter ahead has one interval in which to come, so one that is late or dead does not stop the others.
local wait = next_start(rate, interval, burst) + ahead * interval - rate.now
if wait > 0 then
  if patience_ms == 0 then
    leave_rate(rate, name)
  else
    stand_in(rate, who == 'thread' and rate.threads or rate.awake, name, since, rate.now + math.min(wait, patience_ms * 1000))
  end
  return {math.min(wait, 2 ^ 53), since, rate.backs_off_until > rate.now and 1 or 0}
end

local before = rate.paid
if slack > 0 then leave_rate(rate, name) end
rate.paid, rate.last = math.max(rate.paid, rate.now - slack) + interval, who
save_rate(rate)
local has_old_note = redis.call('EXISTS', rate.waking) == 1 and redis.call('EXISTS', rate.deadlines, rate.calls) == 0
return {0, before, rate.paid, has_old_note and 1 or 0}
