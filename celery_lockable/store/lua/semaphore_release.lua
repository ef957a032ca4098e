-- Give up the caller's place, or its turn, and serve the line.
-- ARGV: token, entry   Result: 1 if the caller held a place that had not lapsed
--include semaphore_shared
local held = (tonumber(redis.call('ZSCORE', leases, token)) or 0) > now
remove(token)
if redis.call('EXISTS', line, wake) > 0 then
  redis.call('DEL', wake)
  leave_line(entry)
  remove_lapsed()
  serve()
end
expire()
return held and 1 or 0
