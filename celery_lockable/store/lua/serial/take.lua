-- On a Redis broker: fetch a serial queue's next message, in one step, so that no crash can lose or reorder it.
-- As in kombu, the message waits in `unacked` until it is acknowledged. `taken` lists those of this queue: the one
-- in progress with score 0, and each deferred one with its due time. These go before the queue's lists.
-- Returns {tag, entry, 1 if it was in progress before}, or {the next due time}, or {}.
--include even_if_full
local taken, unacked, unacked_index = unpack(KEYS)
local lists_by_priority = {unpack(KEYS, 4)}
local new_tag, now, unacked_score, queue_json = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]

local function set_in_progress(tag)
  redis.call('ZADD', taken, 0, tag)
  redis.call('ZADD', unacked_index, unacked_score, tag)
end

even_if_full(taken)
local tag, due = unpack(redis.call('ZRANGE', taken, 0, 0, 'WITHSCORES'))
while tag and tonumber(due) <= now do
  local entry = redis.call('HGET', unacked, tag)
  if entry then
    set_in_progress(tag)
    return {tag, entry, tonumber(due) == 0 and 1 or 0}
  end
  -- kombu has put this message back in its list.
  redis.call('ZREM', taken, tag)
  tag, due = unpack(redis.call('ZRANGE', taken, 0, 0, 'WITHSCORES'))
end

-- Redis does not undo a script that fails. If an ACL denies one of these commands, fail before a message is popped.
redis.call('HDEL', unacked, new_tag)
redis.call('ZADD', taken, 'XX', 0, new_tag)
redis.call('ZADD', unacked_index, 'XX', 0, new_tag)
redis.call('HSET', unacked, new_tag, '')
redis.call('HDEL', unacked, new_tag)

for _, list in ipairs(lists_by_priority) do
  local message = redis.call('RPOP', list)
  if message then
    local entry = '[' .. message .. ', "", ' .. queue_json .. ']'
    redis.call('HSET', unacked, new_tag, entry)
    set_in_progress(new_tag)
    return {new_tag, entry, 0}
  end
end
return {due}
