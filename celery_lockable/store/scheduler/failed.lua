--library scheduler_failed
-- The failed calls that are kept. Each is a hash `failed:TASK_ID`, which expires by itself: its `message`, its JSON
-- `record` (see KeptCall in store/failed_calls.py), when it failed (`at`), what it was kept from (`origin`), and its
-- `member` in two sorted sets. That member is "<its place> <its task id>". `failed` has the members in that order, and
-- `failed-until` by when they expire.
--
-- A worker that dies takes its message with it, unless the scheduler has the call. So any other call that must be kept is
-- *watched* while it runs. The hash `watched` has its record and its message, and its worker renews a timer.
--include scheduler_records
local function unlist_failed(member)
  redis.call('ZREM', base .. 'failed', member)
  redis.call('ZREM', base .. 'failed-until', member)
end

-- Take some expired calls out of the sorted sets, and make those expire with their last call.
local function tidy_failed()
  for _, member in ipairs(redis.call('ZRANGEBYSCORE', base .. 'failed-until', '-inf', digits(now), 'LIMIT', 0, BATCH)) do
    unlist_failed(member)
  end
  local last = redis.call('ZRANGE', base .. 'failed-until', -1, -1, 'WITHSCORES')[2]
  for _, name in ipairs(last and {'failed', 'failed-until'} or {}) do
    redis.call('PEXPIREAT', base .. name, digits(tonumber(last)))
  end
end

-- Forget a kept call, and return whether there was one. With an `origin`, forget it only if it was kept from that.
local function forget_failed(task_id, origin)
  local member, its_origin = unpack(redis.call('HMGET', key('failed', task_id), 'member', 'origin'))
  if not member or (origin and origin ~= its_origin) then return false end
  redis.call('DEL', key('failed', task_id))
  unlist_failed(member)
  tidy_failed()
  return true
end

-- Keep a call for `kept.ms`, in place of any earlier one with its task id.
local function keep_failed(kept, message)
  forget_failed(kept.task_id)
  local entry, member = key('failed', kept.task_id), kept.place .. ' ' .. kept.task_id
  redis.call('HSET', entry, 'record', kept.record, 'message', message, 'at', next_number(), 'origin', kept.origin, 'member', member)
  redis.call('PEXPIRE', entry, digits(kept.ms))
  redis.call('ZADD', base .. 'failed', 0, member)
  redis.call('ZADD', base .. 'failed-until', digits(now + kept.ms), member)
  tidy_failed()
end

-- Stop watching a call. Return what `keep_failed` needs, if it was watched.
local function stop_watching(name)
  local text = redis.call('HGET', base .. 'watched', name)
  set_timer('K' .. name)
  if not text then return end
  redis.call('HDEL', base .. 'watched', name)
  local line_end = string.find(text, '\n', 1, true)
  return cjson.decode(string.sub(text, 1, line_end - 1)), string.sub(text, line_end + 1)
end


--script scheduler/fail
-- A call has failed for good. Keep it, if `kept` says how. With `pauses`, pause its lane, and add its next run there as
-- `add` does. `token` names the start that failed, if the scheduler had the call. Otherwise `watch` may name it.
-- Returns as `close` does. The `status` is 'done', 'full' if Redis has no room to keep it, or 'late' if this start's
-- ending has been seen to already.
--include scheduler_add
local kept, pauses, token, message = args.kept, args.pauses, args.token, ARGV[2]

even_if_full(base .. 'timers')
local failed, status = token and running_call(token), 'done'
if args.watch then stop_watching(args.watch) end
if token and not (failed or is_forgotten(args.ticket)) or failed and (failed.is_settled or failed.retry or failed.replaced) then
  status, kept, pauses = 'late', nil, nil
elseif failed then
  failed.is_settled = true
end
if kept and is_nearly_full() then
  status = 'full'
elseif kept then
  kept.place = kept.place or next_number()
  keep_failed(kept, message)
end
if pauses then
  local lane = open_lane(args.call.lane)
  lane.paused, lane.failure = true, {task = args.call.task, task_id = args.call.task_id, error = args.call.error}
  add_call(message)
end
finish_pending_work()
return close({status = status})


--script scheduler/watch
-- Watch a call that is about to start, under the name `kept.origin`. Without `kept`, stop watching the call `name`.
-- Either way its worker is alive, so forget that it was kept as lost. Returns 0 if Redis has no room for it, else 1.
--include scheduler_failed
--include nearly_full
local name, task_id, kept, message = args.name, args.task_id, args.kept, ARGV[2]

even_if_full(base .. 'timers')
stop_watching(name)
forget_failed(task_id, name)
local has_room = not (kept and is_nearly_full())
if kept and has_room then
  kept.place = next_number()
  redis.call('HSET', base .. 'watched', name, cjson.encode(kept) .. '\n' .. message)
  set_timer('K' .. name, now + args.lease)
end
save_timers()
save_records()
return has_room and 1 or 0


--script scheduler/replay
-- Add a kept call as `add` does, and forget it, unless it is no longer the one that failed `at` that time.
-- A call that has paused its lane is there already, so it is only forgotten.
-- Returns as `close` does. The `status` is 'replayed' or 'gone'. A repeat is 'replayed' while its call is here.
--include scheduler_add
local id, task_id, at, message = args.id, args.call.task_id, args.at, ARGV[2]

even_if_full(base .. 'timers')
local failed_at, origin = unpack(redis.call('HMGET', key('failed', task_id), 'at', 'origin'))
local reply = {status = (failed_at == at or open('calls', id)) and 'replayed' or 'gone'}
if failed_at == at then
  forget_failed(task_id)
  local in_its_lane = open('calls', origin)
  if not (in_its_lane and in_its_lane.state == 'parked') then reply.nudge = add_call(message).nudge end
end
finish_pending_work()
return close(reply)


--script scheduler/discard
-- Forget a kept call, unless it is no longer the one that failed `at` that time. Returns 1 if it did, else 0.
--include scheduler_failed
local task_id, at = args.task_id, args.at

even_if_full(base .. 'timers')
return redis.call('HGET', key('failed', task_id), 'at') == at and forget_failed(task_id) and 1 or 0


--script scheduler/count_failed
-- Returns how many failed calls are kept.
--include scheduler_records
local by_expiry = base .. 'failed-until'

return redis.call('ZCOUNT', by_expiry, digits(now + 1), '+inf')


--script scheduler/list_failed
-- Read one page of the kept calls, from the member `after` on, or only the call with this `task_id`.
-- Returns {the page's last member, or '' if it was the last page; then each call's record and when it failed}.
--include scheduler_records
local after, task_id = args.after, args.task_id

local members = task_id and {redis.call('HGET', key('failed', task_id), 'member') or nil}
  or redis.call('ZRANGEBYLEX', base .. 'failed', after and '(' .. after or '-', '+', 'LIMIT', 0, 100)
local found = {members[100] or ''}
for _, member in ipairs(members) do
  local saved = redis.call('HMGET', key('failed', string.match(member, ' (.*)')), 'member', 'record', 'at')
  if saved[1] == member then
    found[#found + 1] = saved[2]
    found[#found + 1] = saved[3]
  end
end
return found
