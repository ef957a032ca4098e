--script deliveries/begin
-- Count a start of one attempt, unless the attempt has reached its limit or has been repeating too fast.
-- The limit is `most` of what `limited` names, which is 'starts' or 'deaths'. A dead worker cannot report its death, so
-- each start stays in the count's `unsurvived` until deliveries/survived takes it out.
-- `assumed` is how often the attempt may have started, if there is no count. A call that repeats is listed in a
-- lease set. Returns {'start' or 'wait', the starts before this one, ms to wait}, or {'refuse', starts or deaths, 0}.
--include lease_set
local count_key, leases, records = unpack(KEYS)
local args = cjson.decode(ARGV[1])
local token, attempt, task_id = args.token, args.attempt, args.task_id

local QUICK_STARTS, LISTED_MS = 3, 120000

local set = open_lease_set(leases, records)
even_if_full(leases)
local count = cjson.decode(redis.call('GET', count_key) or '{}')
if count.attempt ~= attempt then
  count = {attempt = attempt, starts = args.assumed, assumed = args.assumed, last = 0}
  if count.starts > 0 then count.unsurvived = {uncounted = true} end
end
if count.token == token then return {'start', count.starts - 1, 0} end

local so_far = count.starts
if args.limited == 'deaths' then
  so_far, count.unsurvived = 0, count.unsurvived or {}
  for _ in pairs(count.unsurvived) do so_far = so_far + 1 end
  count.unsurvived[token] = true
end
if so_far >= args.most then return {'refuse', so_far, 0} end

if count.starts >= QUICK_STARTS then
  live_leases(set)
  put_lease(set, task_id, {id = task_id, task = args.task, starts = count.starts}, set.now + LISTED_MS)
  set_expiry(set)
  local pause_ms = math.min(args.first_pause_ms * 2 ^ (count.starts - QUICK_STARTS), args.longest_pause_ms)
  local wait = count.last + pause_ms - set.now
  if wait > 0 then return {'wait', count.starts, wait} end
end
count.token, count.starts, count.last = token, count.starts + 1, set.now
redis.call('SET', count_key, cjson.encode(count), 'PX', args.remember_ms)
return {'start', count.starts - 1, 0}


--script deliveries/undo
-- Take back a start that deliveries/begin counted. Returns nil.
--include even_if_full
local count_key, leases = unpack(KEYS)
local token = ARGV[1]

even_if_full(leases)
local count = cjson.decode(redis.call('GET', count_key) or '{}')
if count.token ~= token then return end
count.token, count.starts, count.last = nil, count.starts - 1, 0
if count.unsurvived then count.unsurvived[token] = nil end
if count.starts == count.assumed then
  redis.call('DEL', count_key)  -- nothing has been counted, and another worker may have ended the call
else
  redis.call('SET', count_key, cjson.encode(count), 'KEEPTTL')
end


--script deliveries/survived
-- Note that the start `token` was no death. The next start may have been counted already. Returns nil.
-- The token of an attempt's first start is 'uncounted'. The next start would assume that it was a death, so this begins
-- the count, for `lease_ms`.
--include even_if_full
local count_key, leases = unpack(KEYS)
local token, attempt, lease_ms = unpack(ARGV)

even_if_full(leases)
local count = cjson.decode(redis.call('GET', count_key) or '{}')
if count.attempt == attempt and count.unsurvived then
  count.unsurvived[token] = nil
  redis.call('SET', count_key, cjson.encode(count), 'KEEPTTL')
elseif token == 'uncounted' then
  redis.call('SET', count_key, cjson.encode({attempt = attempt, starts = 1, assumed = 0, last = 0}), 'PX', lease_ms, 'NX')
end


--script deliveries/end
-- The attempt is over, so forget its count. A retry may have begun its own. Returns nil.
--include lease_set
local count_key, set = KEYS[1], {leases = KEYS[2], records = KEYS[3]}
local attempt, task_id = unpack(ARGV)

if cjson.decode(redis.call('GET', count_key) or '{}').attempt == attempt then redis.call('DEL', count_key) end
remove_lease(set, task_id)
close_lease_set(set)
