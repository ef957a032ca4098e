-- Shared: the lease set in KEYS[1] (token -> deadline) and KEYS[2] (token -> JSON record).
--include clock
--include even_if_full
local leases, records = KEYS[1], KEYS[2]

local function put(token, record, deadline)
  redis.call('HSET', records, token, cjson.encode(record))
  if deadline then redis.call('ZADD', leases, digits(deadline), token) end
end

local function remove(token)
  redis.call('ZREM', leases, token)
  redis.call('HDEL', records, token)
end

-- Remove the lapsed leases. Return the others' records and deadlines, each by token.
local function live()
  local found, deadlines = {}, {}
  local scores = redis.call('ZRANGE', leases, 0, -1, 'WITHSCORES')
  for i = 1, #scores, 2 do
    local token, deadline = scores[i], tonumber(scores[i + 1])
    local record = deadline > now and redis.call('HGET', records, token)
    if record then
      found[token], deadlines[token] = cjson.decode(record), deadline
    else
      remove(token)
    end
  end
  return found, deadlines
end

-- Call after every change: both keys go with the last lease.
local function expire()
  local last = redis.call('ZRANGE', leases, -1, -1, 'WITHSCORES')[2]
  if last then
    last = digits(tonumber(last))
    redis.call('PEXPIREAT', leases, last)
    redis.call('PEXPIREAT', records, last)
  else
    redis.call('DEL', records)
  end
end
