-- Give up the caller's permit, or its turn, and serve the line. Returns 1 if its permit had not lapsed, else 0.
local keys, leases, records, _, line, wake = KEYS, unpack(KEYS, 1, 5)
local entry = ARGV[1]

-- The caller is alone. Its lease has not lapsed, or the keys would have expired with it.
local holders = redis.call('ZRANGE', leases, '0', '1')
if #holders == 1 and holders[1] == string.match(entry, '^%S+') and redis.call('EXISTS', line) == 0 then
  redis.call('DEL', leases, records, wake)
  return 1
end

--include semaphore
local semaphore = open_semaphore(keys, entry)
remove_lapsed(semaphore)
local request = ask_for_wake_lists(semaphore, true)
if request then return request end

local held = redis.call('ZSCORE', leases, semaphore.token)
remove_lease(semaphore, semaphore.token)
redis.call('DEL', wake)
leave_line(semaphore, entry)
serve_line(semaphore)
close_lease_set(semaphore)
return held and 1 or 0
