-- A lock or a semaphore, as a run limit. Threads wait in its own line, and calls in a call line. They take turns.
-- The threads' scripts know nothing of calls. So one entry, with the token "calls", stands in their line for all the
-- calls, first or second. When a thread hands that entry a permit, the workers hear of it: see hand_over.lua.
-- A call whose turn has come gets a reservation: a short lease under its name, which it trades for a real one.
--include semaphore
--include call_line

-- The keys are a semaphore's for the token "calls", then a call line's. The third argument is the workers' channel.
local function open_permit_line(keys, arguments)
  local permit = open_call_line(open_semaphore(keys, 'calls'), keys, 6, arguments)
  permit.channel = arguments[3]
  remove_lapsed(permit)
  return permit
end

local function reservation(name)
  return 'call-' .. name
end

local function get_record(permit, token)
  local record = redis.call('ZSCORE', permit.leases, token) and redis.call('HGET', permit.records, token)
  return record and cjson.decode(record)
end

-- Take the calls' entry out of the threads' line. Return whether it is the calls' turn.
local function step_out(permit)
  local entry = redis.call('HGET', permit.notes, '')
  if not entry then return false end
  local rank = redis.call('ZRANK', permit.line, entry)
  redis.call('HDEL', permit.notes, '')
  leave_line(permit, entry)
  if rank or not redis.call('ZSCORE', permit.leases, 'calls') then return rank == 0 end
  remove_lease(permit, 'calls')
  redis.call('DEL', permit.wake)
  return true
end

local function step_in(permit, limit, turn)
  local entry = 'calls ' .. limit .. ' ' .. permit.channel
  redis.call('HSET', permit.notes, '', entry)
  redis.call('ZADD', permit.line, turn, entry)
  redis.call('ZADD', permit.waiters, digits(permit.now + permit.lease), entry)
  local last = digits(tonumber(redis.call('ZRANGE', permit.waiters, -1, -1, 'WITHSCORES')[2]))
  redis.call('PEXPIREAT', permit.line, last)
  redis.call('PEXPIREAT', permit.waiters, last)
end

local function is_declared(permit, key)
  for _, declared in ipairs(permit.declared) do
    if declared == key then return true end
  end
end

-- Return whether the thread has left the line. If its wake list is needed, note that in `permit.undeclared`.
local function serve_thread(permit, entry)
  local token, limit = string.match(entry, '^(%S+) (%S+)')
  local deadline = tonumber(redis.call('ZSCORE', permit.waiters, entry))
  if deadline then
    if not has_room(permit, limit, redis.call('ZCARD', permit.leases)) then return false end
    if not is_declared(permit, wake_list(permit, token)) then
      permit.undeclared = {'declare these keys'}
      for n, waiter in ipairs(redis.call('ZRANGE', permit.line, 0, 15)) do
        permit.undeclared[n + 1] = wake_list(permit, string.match(waiter, '^%S+'))
      end
      return false
    end
    local fence = grant(permit, entry, deadline)
    hand_over(entry, wake_list(permit, token), fence, deadline)
  end
  leave_line(permit, entry)
  return true
end

-- The reservation notes the call's arrival, `since`: see `take_later_turn` in permit/take.
local function serve_call(permit, name, note, since)
  local entry = reservation(name) .. ' ' .. note.limit .. ' (kept for ' .. note.task .. ')'
  if #permit.to_wake >= 200 or not grant(permit, entry, permit.now + permit.grace, digits(since)) then return false end
  remove_call(permit, name)
  return true
end

-- Give the free permits to calls and threads in turn, and then put the calls' entry back.
local function serve_in_turn(permit, calls_are_next)
  while true do
    local name, note, since = first_call(permit)
    local thread, turn = unpack(redis.call('ZRANGE', permit.line, 0, 0, 'WITHSCORES'))
    if name and (calls_are_next or not thread) then
      if not serve_call(permit, name, note, since) then return step_in(permit, note.limit, 0) end
      calls_are_next = false
    elseif thread and serve_thread(permit, thread) then
      calls_are_next = true
    else
      return name and step_in(permit, note.limit, string.format('%.1f', turn + 0.5))
    end
  end
end

local function close_permit_line(permit, result)
  close_lease_set(permit)
  if #permit.declared > 8 then wake_all_that_are_left(permit) end  -- the run that asked for more keys told nobody
  local lapse = #permit.to_wake >= 200 and 0 or redis.call('ZRANGE', permit.leases, 0, 0, 'WITHSCORES')[2]
  -- Some releases tell no worker, such as version 0.1's. The calls' entry also needs renewing.
  local reply = close_call_line(permit, result, math.min((lapse or math.huge) - permit.now, permit.lease / 3))
  return permit.undeclared or reply
end
