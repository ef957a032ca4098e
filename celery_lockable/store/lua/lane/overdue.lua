-- Look for work in one shard. Each list starts `fraction` of the way through all that is overdue.
-- Returns {the slots that have lapsed, the slots whose message is slow to arrive, the stop marks
-- [, ms until the next slot lapses]}.
--include clock
local due, sent, ids, tickets, purged = unpack(KEYS)
local max_lapsed, max_slow, fraction = unpack(ARGV)

local now = digits(read_clock())
local function overdue(deadlines, most, skipped)
  local count = redis.call('ZCOUNT', deadlines, '-inf', now) - skipped
  local first = math.floor(fraction * math.max(count - most + 1, 0))
  return count > 0 and redis.call('ZRANGE', deadlines, skipped + first, skipped + math.min(first + most, count) - 1) or {}
end

-- A worker of version 0.1 leaves its calls' ids behind. They go once the shard has no call, and none is paused.
if redis.call('EXISTS', due, purged) == 0
  and not string.find(table.concat(redis.call('HKEYS', tickets), ' '), 'paused:') then
  redis.call('UNLINK', ids)
end

local next_due = redis.call('ZRANGEBYSCORE', due, '(' .. now, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
local marks = redis.call('ZRANGEBYSCORE', due, -1, -1)  -- these stay for as long as their bodies run: see `stop_mark`
return {overdue(due, max_lapsed, #marks), overdue(sent, max_slow, 0), marks, next_due and next_due - now}
