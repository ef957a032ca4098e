-- Take over one overdue slot. It comes back as 'sending', or, if the caller must first settle what became of
-- its body, as 'running' or 'finishing'.
-- ARGV: ..., token   Result: the slot, unless someone else was quicker
--include lane
even_if_full(due)
local token = ARGV[3]
local function passed(index)
  return (tonumber(redis.call('ZSCORE', index, member(token))) or now + 1) <= now
end
if not passed(due) and not passed(sent) then return handed end

local slot = get(token)
remove(token)
if not slot then return handed end

if slot.state == 'sending' or slot.state == 'queued' then
  -- The ticket stays good, or a backlog longer than the period would make every copy stale before its turn.
  slot.state, slot.copies = 'sending', (slot.copies or 0) + 1
  hand(token, slot)
elseif slot.retry or slot.state == 'held' or (slot.state == 'running' and slot.rerun) then
  send_again(slot)
else
  hand(next_fence(calls), slot)
end
return handed
