-- Add a call in place of those that wait, and with `stops_running` of those that have a slot. It spares the calls of
-- its own `group`, and the one that sent it. If it `may_be_late` and a newer call has come, it is replaced itself.
-- Returns as lane/join does, or the status 'late', or 'more' if there are more to replace and it must be sent again.
--include lane_entry
local lane, newest, dedup_key = open_lane(KEYS, ARGV), KEYS[8], KEYS[9]
local call, message, limit, dedup_ms, task_id, group, parent_id, channel = unpack(ARGV, 3)
local sent_at, may_be_late, stops_running = tonumber(ARGV[11]), ARGV[12] == '1', ARGV[13] == '1'
local first_delivery, already_accepted = ARGV[14] == '1', ARGV[15] == '1'

local function is_in_group(other)
  return group ~= '' and string.find(string.match(redis.call('HGET', lane.calls, other) or '', '^[^\n]*'), group, 1, true)
end

-- From the back, as a call of its own group has replaced all before it. Return whether none is left.
local function replace_waiting()
  for _ = 1, 100 do
    local other = string.match(redis.call('LINDEX', lane.waiting, -1) or '', ':(.*)')
    if not other or is_in_group(other) then return true end
    redis.call('RPOP', lane.waiting)
    if unmark(lane, other) then redis.call('HDEL', lane.calls, other) else retire(lane, other, 'replaced') end
  end
end

local function replace_in_slots()
  local slots = redis.call('HGETALL', lane.slots)
  local parent = string.match(redis.call('HGET', lane.ids, id_field(parent_id)) or '', '^%d+:(.*):%w+$')
  for i = 2, #slots, 2 do
    local token, slot = slots[i - 1], cjson.decode(slots[i])
    local is_spared = is_retired(token) or slot.call == parent or is_in_group(slot.call)
    if not is_spared and slot.state ~= 'running' and slot.state ~= 'finishing' then
      remove_slot(lane, token)
      retire(lane, slot.call, 'replaced')
    elseif not is_spared then
      slot.replaced = true
      put_slot(lane, token, slot)
      if slot.state == 'running' then
        redis.call('ZADD', lane.due, -1, stop_mark(lane, token))
        redis.pcall('PUBLISH', channel, 0)
      end
    end
  end
end

-- A full Redis must refuse the call before anything is replaced, so the first write is one that needs memory.
if already_accepted then even_if_full(lane.due) end
local copy = find_copy(lane, call, dedup_key, dedup_ms, first_delivery)
if copy then return {copy, {}} end
local newest_sent_at, newest_group = read_newest(lane, newest, 'newest')
if may_be_late and sent_at < newest_sent_at and (group == '' or group ~= newest_group) then
  store_call(lane, call, message, task_id, dedup_key, dedup_ms)
  retire(lane, call, 'replaced')
  return {'late', lane.handed}
end

note_newest(lane, newest, 'newest', sent_at, group)
if not replace_waiting() then return {'more', lane.handed} end
if stops_running then replace_in_slots() end
redis.call('HSET', lane.calls, 'limit', limit)
redis.call('RPUSH', lane.waiting, store_call(lane, call, message, task_id, dedup_key, dedup_ms))
fill_slots(lane)
return {'joined', lane.handed}
