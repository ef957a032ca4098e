-- Take a permit for `hold_ms` for the call `name`, whose body is about to start, or else put the call in line.
-- `entry` is as a thread's. Returns a call line's reply, whose result is the fence, or 0.
--include permit_line
local permit = open_permit_line(KEYS, ARGV)
local name, since, note, entry, hold_ms = unpack(ARGV, 4)

local token, limit, host = string.match(entry, '^(%S+) (%S+) (.*)$')

local function hold(record)
  local call = cjson.decode(note)
  record.task, record.id, record.host, record.since = call.task, call.id, host, permit.now
  record.fence, record.state = next_fence(permit.records, permit.micros), not tonumber(limit) and limit or nil
  put_lease(permit, token, record, permit.now + hold_ms)
  return record.fence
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
