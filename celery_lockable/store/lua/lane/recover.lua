-- Take over one overdue slot. It comes back as 'sending', or, if the caller must first settle what became of
-- its body, in its own state. `seems_lost` says that its message has left its queue.
-- Returns a list of that slot, which is empty if someone else was quicker. Returns 'given up' if the lane now stops
-- sending the call: a worker without this package would run every copy, and report none.
--include lane
--include lane_given_up
local lane, token, seems_lost = open_lane(KEYS, ARGV), ARGV[3], ARGV[4] == '1'

local function is_overdue(deadlines)
  return (tonumber(redis.call('ZSCORE', deadlines, member(lane, token))) or math.huge) <= lane.now
end

local function is_a_burst_moving_on()
  local slots = redis.call('HGETALL', lane.slots)
  for i = 2, #slots, 2 do
    if not is_retired(slots[i - 1]) and not cjson.decode(slots[i]).asleep then return true end
  end
end

even_if_full(lane.due)
if not is_overdue(lane.due) and not is_overdue(lane.sent) then return {} end
local slot = get_slot(lane, token)
-- A burst stays open while its lane is paused.
if slot and slot.asleep and slot.id and is_paused(lane) then
  put_slot(lane, token, slot, 1000)
  return {}
end
-- Bursts must reach their next lane in order. Until the one before has, this one stays open.
if slot and slot.asleep and slot.moves_on and is_a_burst_moving_on() then
  put_slot(lane, token, slot, 100)
  return {}
end
remove_slot(lane, token)
if not slot then return {} end

local had_given_up = has_given_up(slot)
if slot.state == 'queued' and seems_lost then slot.vanished = (slot.vanished or 0) + 1 end
if has_given_up(slot) then
  put_slot(lane, token, slot, 86400000)
  if not had_given_up then return 'given up' end
elseif slot.state == 'sending' or slot.state == 'queued' then
  -- The ticket stays good, or a backlog longer than the period would make every copy stale before its turn.
  slot.state, slot.copies, slot.asleep = 'sending', (slot.copies or 0) + (slot.asleep and 0 or 1), nil
  hand_to_caller(lane, token, slot)
elseif is_retired(token) then
  retire(lane, slot.call, slot.state)
elseif slot.retry or slot.state == 'held' or (slot.state == 'running' and (slot.rerun or slot.replaced)) then
  send_again(lane, slot)
else
  if slot.state == 'running' then note_given_up(lane, token) end
  hand_to_caller(lane, next_fence(lane.calls, lane.micros), slot)
end
return lane.handed
