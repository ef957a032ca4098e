-- A debounced call sleeps in a slot of its key's lane until the slot lapses, and a worker then sends it. While it
-- sleeps, the lane's field `burst:<task>` is its ticket, and its slot has the burst's task `id`. Tasks that use the same
-- key share the lane, but each has its own burst.
--include lane

-- Return the ticket and the slot of the burst that a new call would be part of, if there is one.
local function find_burst(lane, task)
  local ticket = redis.call('HGET', lane.calls, 'burst:' .. task)
  local slot = ticket and get_slot(lane, ticket)
  if slot and slot.asleep and slot.state == 'sending' then return ticket, slot end
end
