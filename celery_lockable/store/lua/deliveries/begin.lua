-- Count a start of one attempt, unless it has had `most` (0 for no limit) or has been repeating too fast.
-- `earlier` is how many starts to assume if none was counted. A call that repeats is listed in a lease set.
-- Returns {'start', 'wait' or 'refuse'; the starts before this one; ms to wait}.
--include lease_set
local count_key, leases, records = unpack(KEYS)
local token, attempt, task_id, task, most, earlier, remember_ms = unpack(ARGV)

local QUICK_STARTS, FIRST_PAUSE_MS, LONGEST_PAUSE_MS, LISTED_MS = 3, 500, 20000, 120000

local set = open_lease_set(leases, records)
even_if_full(leases)
local count = cjson.decode(redis.call('GET', count_key) or '{}')
if count.attempt ~= attempt then
  count = {attempt = attempt, starts = tonumber(earlier), assumed = tonumber(earlier), last = 0}
end
if count.token == token then return {'start', count.starts - 1, 0} end
if most ~= '0' and count.starts >= tonumber(most) then return {'refuse', count.starts, 0} end

if count.starts >= QUICK_STARTS then
  live_leases(set)
  put_lease(set, task_id, {id = task_id, task = task, starts = count.starts}, set.now + LISTED_MS)
  set_expiry(set)
  local wait = count.last + math.min(FIRST_PAUSE_MS * 2 ^ (count.starts - QUICK_STARTS), LONGEST_PAUSE_MS) - set.now
  if wait > 0 then return {'wait', count.starts, wait} end
end
count.token, count.starts, count.last = token, count.starts + 1, set.now
redis.call('SET', count_key, cjson.encode(count), 'PX', remember_ms)
return {'start', count.starts - 1, 0}
