-- On a Redis broker: fetch a serial queue's next message, in one step, so that no crash can lose or reorder it.
-- As in kombu, the message waits in `unacked` until it is acknowledged. `taken` lists those of this queue: the one
-- at work with score 0, and each deferred one with its due time. These go before the queue's lists.
-- KEYS: taken, unacked, unacked_index, the queue's lists by priority
-- ARGV: new tag, now, score for unacked_index, the queue's name as JSON
-- Result: {tag, entry, 1 if it was at work before}, or {the next due time}, or {}
--include even_if_full
local taken, unacked, index = KEYS[1], KEYS[2], KEYS[3]
even_if_full(taken)

local function at_work(tag)
  redis.call('ZADD', taken, 0, tag)
  redis.call('ZADD', index, ARGV[3], tag)
end

local first = redis.call('ZRANGE', taken, 0, 0, 'WITHSCORES')
while first[1] and tonumber(first[2]) <= tonumber(ARGV[2]) do
  local entry = redis.call('HGET', unacked, first[1])
  if entry then
    at_work(first[1])
    return {first[1], entry, tonumber(first[2]) == 0 and 1 or 0}
  end
  redis.call('ZREM', taken, first[1])  -- kombu has put it back in its list
  first = redis.call('ZRANGE', taken, 0, 0, 'WITHSCORES')
end

-- Redis does not undo a script that fails. If an ACL denies one of these commands, fail before a message is popped.
redis.call('HDEL', unacked, ARGV[1])
redis.call('ZADD', taken, 'XX', 0, ARGV[1])
redis.call('ZADD', index, 'XX', 0, ARGV[1])
redis.call('HSET', unacked, ARGV[1], '')
redis.call('HDEL', unacked, ARGV[1])

for i = 4, #KEYS do
  local message = redis.call('RPOP', KEYS[i])
  if message then
    local entry = '[' .. message .. ', "", ' .. ARGV[4] .. ']'
    redis.call('HSET', unacked, ARGV[1], entry)
    at_work(ARGV[1])
    return {ARGV[1], entry, 0}
  end
end
return {first[2]}
