--library lease_set
-- A lease set is two keys: `leases` (token -> deadline in ms) and `records` (token -> JSON record).
--include clock
--include even_if_full

local function open_lease_set(leases, records)
  local now, micros = read_clock()
  return {leases = leases, records = records, now = now, micros = micros}
end

-- Write a lease's record and deadline. Without a deadline, the lease keeps the one that it has.
local function put_lease(set, token, record, deadline)
  redis.call('HSET', set.records, token, cjson.encode(record))
  if deadline then redis.call('ZADD', set.leases, digits(deadline), token) end
end

local function remove_lease(set, token)
  redis.call('ZREM', set.leases, token)
  redis.call('HDEL', set.records, token)
end

-- Remove the lapsed leases. Return the records and the deadlines of the others, each by token.
local function live_leases(set)
  local found, deadlines = {}, {}
  local scores = redis.call('ZRANGE', set.leases, 0, -1, 'WITHSCORES')
  for i = 1, #scores, 2 do
    local token, deadline = scores[i], tonumber(scores[i + 1])
    local record = deadline > set.now and redis.call('HGET', set.records, token)
    if record then
      found[token], deadlines[token] = cjson.decode(record), deadline
    else
      remove_lease(set, token)
    end
  end
  return found, deadlines
end

-- Make both keys expire with the last lease. Return nothing if there is no lease.
local function set_expiry(set)
  local last = redis.call('ZRANGE', set.leases, -1, -1, 'WITHSCORES')[2]
  if not last then return end
  last = digits(tonumber(last))
  redis.call('PEXPIREAT', set.leases, last)
  return redis.call('PEXPIREAT', set.records, last)
end

-- Make the keys expire with the last lease, or go at once if there is none. Call this after changing the leases.
local function close_lease_set(set)
  if not set_expiry(set) then redis.call('DEL', set.records) end
end


--script lease/count
-- Returns how many leases have not lapsed.
--include clock
local leases = KEYS[1]

return redis.call('ZCOUNT', leases, digits(read_clock() + 1), '+inf')


--script lease/holds
-- Returns 1 if the token has a lease that has not lapsed, else 0.
--include clock
local leases, token = KEYS[1], ARGV[1]

return is_live(leases, token, read_clock()) and 1 or 0


--script lease/list
-- Read one page of a lease set. It writes nothing, not even to remove a lapsed lease, which may yet be renewed.
-- Returns JSON: [the next cursor, the clock in ms, [token, ms left, record]...].
--include clock
local leases, records, cursor = KEYS[1], KEYS[2], ARGV[1]

local now = read_clock()
local next_cursor, scores = unpack(redis.call('ZSCAN', leases, cursor, 'COUNT', 200))
local parts = {cjson.encode(next_cursor), digits(now)}
for i = 1, #scores, 2 do
  local token, left = scores[i], tonumber(scores[i + 1]) - now
  local record = left > 0 and redis.call('HGET', records, token)
  if record then parts[#parts + 1] = '[' .. cjson.encode(token) .. ',' .. digits(left) .. ',' .. record .. ']' end
end
return '[' .. table.concat(parts, ',') .. ']'


--script lease/put
-- Add a lease that excludes nobody. It only shows operators that something is there. Returns nil.
--include lease_set
local leases, records = unpack(KEYS)
local token, record, lease_ms = ARGV[1], cjson.decode(ARGV[2]), ARGV[3]

local set = open_lease_set(leases, records)
even_if_full(leases)
live_leases(set)
put_lease(set, token, record, set.now + lease_ms)
set_expiry(set)


--script lease/remove
-- Remove one lease and its record. Returns nil.
--include lease_set
local set, token = {leases = KEYS[1], records = KEYS[2]}, ARGV[1]

remove_lease(set, token)
close_lease_set(set)


--script lease/renew
-- Renew one lease. A lapsed one that is still listed is safe to renew: whoever grants it to another removes it first.
-- Without `records`, the keys' expiry is left alone. `index` is as in index_call, in task_locks/claims.lua.
-- `is_sending` is 1 for a caller that is still publishing. Once task_lock/sent has lengthened its claim, a late
-- renewal must not shorten it again.
-- Returns 1 if the lease is still held, else 0.
-- This script must never delete a key, as it also runs while a Cluster moves its slot: see cluster.py.
--include lease_set
local leases, records, index = unpack(KEYS)
local token, lease_ms, is_sending = unpack(ARGV)

local set = open_lease_set(leases, records)
even_if_full(leases)
if not redis.call('ZSCORE', leases, token) then return 0 end
if is_sending == '1' and cjson.decode(redis.call('HGET', records, token) or '{}').state ~= 'sending' then
  return 0
end
redis.call('ZADD', leases, digits(set.now + lease_ms), token)
if records then set_expiry(set) end
if index and index ~= leases and redis.call('PTTL', index) < tonumber(lease_ms) then
  redis.call('PEXPIRE', index, lease_ms)
end
return 1
