-- Give up the caller's permit, or its turn, and serve the line. Returns 1 if its permit had not lapsed, else 0.
local keys, leases, records, waiters, line, wake, next_wake = KEYS, unpack(KEYS, 1, 6)
local entry = ARGV[1]

-- A caller that holds alone has not lapsed, or the keys would have expired with its lease.
local holders = redis.call('ZRANGE', leases, '0', '1')
local holds_alone = #holders == 1 and holders[1] == string.match(entry, '^%S+')
local first, second = unpack(redis.call('ZRANGE', line, '0', '1'))
if holds_alone and not first then
  redis.call('DEL', leases, records, wake)
  return 1
end

--include semaphore
local semaphore = open_semaphore(keys, entry)

-- The usual hand-over of a lock, in half the commands: there is room for the first in line alone, whose wake list is
-- already declared. Return whether that was so.
local function hand_to_first()
  local token, limit = string.match(first, '^(%S+) (%S+)')
  if next_wake ~= wake_list(semaphore, token) then return false end
  if second and has_room(semaphore, string.match(second, '^%S+ (%S+)'), 1, limit) then return false end
  local deadline = tonumber(redis.call('ZSCORE', waiters, first))
  if not deadline or deadline <= semaphore.now then return false end
  redis.call('DEL', leases, wake)
  redis.call('HDEL', records, semaphore.token)
  hand_over(first, next_wake, wake_message(token, grant(semaphore, first, deadline), second), deadline)
  leave_line(semaphore, first)
  redis.call('PEXPIREAT', leases, digits(deadline))
  redis.call('PEXPIREAT', records, digits(deadline))
  return true
end

if holds_alone and hand_to_first() then return 1 end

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
