-- A lease set is two keys: `leases` (token -> deadline in ms) and `records` (token -> JSON record).
--include clock
--include even_if_full

local function open_lease_set(leases, records)
  local now, micros = read_clock()
  return {leases = leases, records = records, now = now, micros = micros}
end

-- Without a deadline, the lease keeps the one that it has.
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

-- Call this after changing the leases, so that no key outlasts them.
local function close_lease_set(set)
  if not set_expiry(set) then redis.call('DEL', set.records) end
end
