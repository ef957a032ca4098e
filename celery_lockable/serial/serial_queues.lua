--script serial/sync
-- Write one worker's record, less any queue that another owns, and read everyone's. A record has `host`, `wants`,
-- `owns`, `full`, `running` and `faults`. A worker that wants and owns nothing leaves. It is `joining` until its token
-- is known to be listed, in place of `previous_token`. Unless `channel` is '', the change is announced there.
-- Each record has a higher `number` than the last, so that a slow copy of an older one gives up no queue.
-- Returns nil if the lease is gone, else {the clock in microseconds, the paused queues, {{token, ms left, record}...}}.
--include lease_set
local leases, records, paused = unpack(KEYS)
local token, joining, previous_token, lease_ms = ARGV[1], ARGV[2] == '1', ARGV[3], ARGV[4]
local mine, channel = cjson.decode(ARGV[5]), ARGV[6]

local roster = open_lease_set(leases, records)
even_if_full(leases)
if joining then remove_lease(roster, previous_token) end
local workers, deadlines = live_leases(roster)
if not joining and not workers[token] then return false end
if workers[token] and (workers[token].number or 0) > (mine.number or 0) then return false end
workers[token] = nil

local taken, granted = {}, {}
for _, worker in pairs(workers) do
  for _, queue in ipairs(worker.owns) do taken[queue] = true end
end
for _, queue in ipairs(mine.owns) do
  if not taken[queue] then granted[#granted + 1] = queue end
end
mine.owns = granted

if #granted + #mine.wants > 0 then
  workers[token], deadlines[token] = mine, roster.now + lease_ms
  put_lease(roster, token, mine, deadlines[token])
else
  remove_lease(roster, token)
end
close_lease_set(roster)
if channel ~= '' then redis.pcall('PUBLISH', channel, token) end

local listed = {}
for other, worker in pairs(workers) do
  listed[#listed + 1] = {other, deadlines[other] - roster.now, cjson.encode(worker)}
end
return {digits(roster.micros), redis.call('SMEMBERS', paused), listed}


--script serial/pause
-- Pause a serial queue with SADD, or resume it with SREM. Returns 1 if that changed anything, else 0.
local paused = KEYS[1]
local command, queue, channel = unpack(ARGV)

redis.call('SREM', paused, '') -- after a write that needs no memory, a full Redis lets a script go on
local changed = redis.call(command, paused, queue)
-- A user who may not publish still succeeds, as workers also read the roster unasked.
redis.pcall('PUBLISH', channel, '')
return changed


--script serial/take
-- On a Redis broker: fetch a serial queue's next message, in one script, so that no crash can lose or reorder it.
-- As in kombu, the message waits in `unacked` until it is acknowledged. `taken` lists this queue's messages there:
-- the one in progress with score 0, and each deferred one with its due time. These go before the queue's lists.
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


--script serial/settle
-- On a Redis broker: acknowledge a taken message or, given a due time, defer it. Returns nil.
--include even_if_full
local taken, unacked, unacked_index = unpack(KEYS)
local tag, due, unacked_score = unpack(ARGV)

even_if_full(taken)
if due then
  redis.call('ZADD', taken, 'XX', due, tag)
  redis.call('ZADD', unacked_index, 'XX', unacked_score, tag)
else
  redis.call('ZREM', taken, tag)
  redis.call('HDEL', unacked, tag)
  redis.call('ZREM', unacked_index, tag)
end


--script serial/save
-- Add a message to the end of a serial queue's saved messages. A worker that has lost its lease may not, as the next
-- owner could have run that message already. Returns 1 if it is saved, or 0 if the lease is gone.
--include clock
local leases, saved = unpack(KEYS)
local token, entry = unpack(ARGV)

if not is_live(leases, token, read_clock()) then return 0 end
local last = redis.call('ZRANGE', saved, -1, -1, 'WITHSCORES')[2] or 0
redis.call('ZADD', saved, 'NX', last + 1, entry)
return 1
