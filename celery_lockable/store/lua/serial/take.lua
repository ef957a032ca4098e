-- On a Redis broker: fetch a serial queue's next message, in one step, so that no crash can lose or reorder it.
-- As in kombu, the message waits in `unacked` until it is acknowledged. `taken` lists those of this queue: the one
-- in progress with score 0, and each deferred one with its due time. These go before the queue's lists.
-- Returns {its tag, entry, 1 if it was in progress before}, or {the next due time}, or {}.
--include even_if_full
local taken, unacked, unacked_index = unpack(KEYS)
local lists_by_priority = {unpack(KEYS, 4)}
local new_tag, now, unacked_score, queue_json = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]

local function set_in_progress(entry, was_in_progress)
  redis.call('HSET', unacked, new_tag, entry)
  redis.call('ZADD', taken, 0, new_tag)
  redis.call('ZADD', unacked_index, unacked_score, new_tag)
  return {new_tag, entry, was_in_progress and 1 or 0}
end

even_if_full(taken)
-- Redis does not undo a script that fails. If an ACL denies one of these commands, fail before a message is moved.
redis.call('HDEL', unacked, '')
redis.call('ZADD', taken, 'XX', 0, '')
redis.call('ZADD', unacked_index, 'XX', 0, '')
redis.call('HSET', unacked, '', '')
redis.call('HDEL', unacked, '')

local tag, due = unpack(redis.call('ZRANGE', taken, 0, 0, 'WITHSCORES'))
while tag and tonumber(due) <= now do
  local entry = redis.call('HGET', unacked, tag)
  -- A higher score means that a new owner took the message after this request was sent. That owner will acknowledge
  -- the message by its present tag, so the tag must not change.
  local is_late = (tonumber(redis.call('ZSCORE', unacked_index, tag)) or 0) > tonumber(unacked_score)
  if entry and is_late and tonumber(due) == 0 then return {tag, entry, 1} end
  -- kombu may have listed the old tag as overdue, and be about to put a copy of the message back in its list.
  -- If there is no entry, it has done so already.
  redis.call('ZREM', taken, tag)
  redis.call('ZREM', unacked_index, tag)
  redis.call('HDEL', unacked, tag)
  if entry then return set_in_progress(entry, tonumber(due) == 0) end
  tag, due = unpack(redis.call('ZRANGE', taken, 0, 0, 'WITHSCORES'))
end

for _, list in ipairs(lists_by_priority) do
  local message = redis.call('RPOP', list)
  if message then return set_in_progress('[' .. message .. ', "", ' .. queue_json .. ']') end
end
return {due}
