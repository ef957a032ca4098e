-- Store a call in place of its burst's earlier one, and put off the burst's run. `how` says whose `task_id` it has:
--   first    a new one, as its caller believes that no burst is under way
--   later    the burst's
--   own      its own, which it cannot change. It came through the broker, so it may be older than the stored call.
-- `moves_on` says that the call will join another lane. Returns {status, the slots to send, ms until it is due}. The
-- status is 'first', 'later', 'late', 'known', 'gone', or 'wrong' if the caller was mistaken about the burst.
--include lane_entry
--include burst
local lane, newest, dedup_key = open_lane(KEYS, ARGV), KEYS[8], KEYS[9]
local message, task_id, how, period_ms, max_wait_ms, channel = unpack(ARGV, 3)
local sent_at, moves_on, task = tonumber(ARGV[9]), ARGV[10] == '1', ARGV[11]
local call, dedup_ms, first_delivery = ARGV[12], ARGV[13], ARGV[14] == '1'  -- not for 'later'

local ticket, slot = find_burst(lane, task)
local is_later, since = slot and slot.id == task_id, slot and slot.since or lane.now
if how ~= 'later' then
  local copy = find_copy(lane, call, dedup_key, dedup_ms, first_delivery)
  if copy then return {copy, {}, 0} end
end
if (how == 'first' and slot) or (how == 'later' and not is_later) then return {'wrong', {}, 0} end
if how == 'first' and is_nearly_full() then return refuse_for_memory() end

if how == 'own' then
  even_if_full(lane.due)
  if sent_at < read_newest(lane, newest, 'newest:' .. task) then
    if is_later then return {'known', {}, 0} end
    store_call(lane, call, message, task_id, dedup_key, dedup_ms)
    retire(lane, call, 'replaced')
    return {'late', lane.handed, 0}
  end
end
note_newest(lane, newest, 'newest:' .. task, sent_at, '')

local status = slot and 'later' or 'first'
local due_before = slot and tonumber(redis.call('ZSCORE', lane.due, member(lane, ticket))) or math.huge
if is_later then
  redis.call('HSET', lane.calls, slot.call, message)
  if dedup_key then redis.call('SET', dedup_key, slot.call, 'PX', dedup_ms) end
else
  if slot then
    remove_slot(lane, ticket)
    retire(lane, slot.call, 'replaced')
  end
  store_call(lane, call, message, task_id, dedup_key, dedup_ms)
  ticket = issue_ticket(lane, next_fence(lane.calls, lane.micros))
  slot = {call = call, state = 'sending', asleep = true, since = since, id = task_id}
  redis.call('HSET', lane.calls, 'burst:' .. task, ticket)
end
local ms = math.max(math.min(period_ms + 1, since + max_wait_ms - lane.now), 0)
slot.moves_on = moves_on or nil
put_slot(lane, ticket, slot, ms)
if lane.now + ms < due_before then redis.pcall('PUBLISH', channel, digits(ms)) end
return {status, lane.handed, ms}
