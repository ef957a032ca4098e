-- Give up the caller's place, or its turn, and serve the line.
-- ARGV: entry   Result: 1 if the caller held a place that had not lapsed

-- The caller is alone. Its lease has not lapsed, or the keys would have expired with it.
local holders = redis.call('ZRANGE', KEYS[1], '0', '1')
if #holders == 1 and holders[1] == string.match(ARGV[1], '^%S+') and redis.call('EXISTS', KEYS[4]) == 0 then
  redis.call('DEL', KEYS[1], KEYS[2], KEYS[5])
  return 1
end

--include semaphore
remove_lapsed()
local request = ask_for_wake_lists(true)
if request then return request end

local held = redis.call('ZSCORE', leases, token)
remove(token)
redis.call('DEL', wake)
leave_line(entry)
serve()
expire()
return held and 1 or 0
