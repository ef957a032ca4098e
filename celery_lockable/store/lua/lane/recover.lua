-- Take over one overdue slot. It comes back as 'sending', or, if the caller must first settle what became of
-- its body, as 'running' or 'finishing'. Returns a list of that slot, which is empty if someone else was quicker.
--include lane
local lane, token = open_lane(KEYS, ARGV), ARGV[3]

local function is_overdue(deadlines)
  return (tonumber(redis.call('ZSCORE', deadlines, member(lane, token))) or math.huge) <= lane.now
end

even_if_full(lane.due)
if not is_overdue(lane.due) and not is_overdue(lane.sent) then return {} end
local slot = get_slot(lane, token)
remove_slot(lane, token)
if not slot then return {} end

if slot.state == 'sending' or slot.state == 'queued' then
  -- The ticket stays good, or a backlog longer than the period would make every copy stale before its turn.
  slot.state, slot.copies, slot.asleep = 'sending', (slot.copies or 0) + (slot.asleep and 0 or 1), nil
  hand_to_caller(lane, token, slot)
elseif slot.retry or slot.state == 'held' or (slot.state == 'running' and slot.rerun) then
  send_again(lane, slot)
else
  hand_to_caller(lane, next_fence(lane.calls, lane.micros), slot)
end
return lane.handed
