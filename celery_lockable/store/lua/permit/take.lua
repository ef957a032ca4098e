-- Take a permit for `hold_ms` for the call `name`, whose body is about to start, or else put the call in line.
-- `entry` is as a thread's. Returns a call line's reply, whose result is the fence, or 0.
--include permit_line
local permit = open_permit_line(KEYS, ARGV)
local name, since, note, entry, hold_ms = unpack(ARGV, 4)

local token, limit, host = string.match(entry, '^(%S+) (%S+) (.*)$')

local function hold(record)
  local call = cjson.decode(note)
  record.task, record.id, record.host, record.since, record.arrival = call.task, call.id, host, permit.now, nil
  record.fence, record.state = next_fence(permit.records, permit.micros), not tonumber(limit) and limit or nil
  put_lease(permit, token, record, permit.now + hold_ms)
  return record.fence
end

-- Behind a broker's backlog, every woken call comes too late for its own turn, and finds the permit kept for a later
-- call. So it takes that call's turn, or the permit would stand idle for as long as the backlog lasts.
local function take_later_turn()
  local soon = digits(permit.now + permit.grace)
  for _, holder in ipairs(redis.call('ZRANGEBYSCORE', permit.leases, '-inf', soon, 'LIMIT', 0, 100)) do
    local record = get_record(permit, holder)
    local is_later = record and record.arrival and tonumber(record.arrival) > tonumber(since)
    if is_later and has_room(permit, limit, redis.call('ZCARD', permit.leases) - 1) then
      remove_lease(permit, holder)
      remove_call(permit, name)
      return grant(permit, reservation(name) .. ' ' .. limit .. ' ' .. host, soon)
    end
  end
end

local mine = get_record(permit, token)
if mine then  -- the reply was lost, or more keys were needed
  put_lease(permit, token, mine, permit.now + hold_ms)
  serve_in_turn(permit, step_out(permit))
  return close_permit_line(permit, mine.fence)
end

local reserved = get_record(permit, reservation(name))
if not reserved and redis.call('EXISTS', permit.calls, permit.line) == 0
  and has_room(permit, limit, redis.call('ZCARD', permit.leases)) then
  local fence = hold({})
  set_expiry(permit)
  return {fence, {}, -1}
end

local calls_are_next = step_out(permit)
if not reserved and take_later_turn() then reserved = {} end
-- A thread may hold the other limit that this call waits for, and wait for this one.
if reserved and permit.now > (reserved.kept or math.huge) + 2 * permit.grace and redis.call('EXISTS', permit.line) == 1 then
  remove_lease(permit, reservation(name))
  reserved, calls_are_next = false, false
end
if not reserved then add_call(permit, name, since, note) end
serve_in_turn(permit, calls_are_next)

reserved = get_record(permit, reservation(name))
if not reserved then return close_permit_line(permit, 0) end
remove_lease(permit, reservation(name))
return close_permit_line(permit, hold(reserved))
