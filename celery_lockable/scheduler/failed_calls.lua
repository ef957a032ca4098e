--library scheduler_failed
-- The failed calls that are kept. Each is a hash `failed:TASK_ID`, which expires by itself: its `message`, its JSON
-- `record` (see KeptCall in failed_calls.py), when it failed (`at`), what it was kept from (`origin`), and its
-- `member` in two sorted sets. That member is "<its place> <its task id>". `failed` has the members in that order, and
-- `failed-until` by when they expire.
--
-- A worker that dies takes its message with it, unless the scheduler has the call. So any other call that must be kept is
-- *watched* while it runs. The hash `watched` has its record and its message, and its worker renews a timer.
-- If that worker dies before the broker has its acknowledgement, the call is both kept and delivered again. Whichever
-- comes first runs: a redelivery forgets the kept call, and a replay leaves the note `replayed:NAME`.
--include scheduler_records
local function unlist_failed(member)
  redis.call('ZREM', base .. 'failed', member)
  redis.call('ZREM', base .. 'failed-until', member)
end

-- Take some expired calls out of the sorted sets, and make those expire with their last call.
local function tidy_failed()
  for _, member in ipairs(redis.call('ZRANGEBYSCORE', base .. 'failed-until', '-inf', digits(now), 'LIMIT', 0, AT_ONCE)) do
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
  if kept.is_watched then redis.call('HSET', entry, 'was_watched', 1) end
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
  local newline = string.find(text, '\n', 1, true)
  return cjson.decode(string.sub(text, 1, newline - 1)), string.sub(text, newline + 1)
end


--script scheduler/fail
-- A call has failed for good. Keep it, if `kept` says how. With `pauses`, pause its `lane` for that `failure`, and add
-- any next run there as `add` does. If the scheduler had the call, `start` has its `id`, `ticket` and latest `token`.
-- Otherwise `watch` may name it. A serial queue's call may fail while it `is_waiting`, and is then removed here.
-- Returns as `close` does. The `status` is 'done', 'full' if Redis has no room to keep it, or 'late' if this start's
-- ending has been seen to already.
--include scheduler_add
local kept, pauses, failed_start, message = args.kept, args.pauses, args.start, ARGV[2]

-- Return whether nothing else has become of the call. After a lapsed lease, it may already wait to run again.
local function is_unsettled(call)
  if not call then return is_forgotten(failed_start.ticket) end
  if call.token ~= failed_start.token or call.is_settled or call.retry or call.replaced then return false end
  if failed_start.is_waiting then return call.state ~= 'running' and call.state ~= 'ending' end
  return call.state == 'running' or (call.state == 'ending' and call.why == 'died')
end

-- Return whether a call outside the scheduler has been kept for this failure already, and may have been replayed since.
-- That is so if this `request` is sent twice, or if its watch lapsed and the call was replayed as one that had died.
local function has_been_kept(name)
  local has_lapsed = not stop_watching(name) and redis.call('EXISTS', key('replayed', name)) == 1
  return not redis.call('SET', key('reported', args.request), 1, 'NX', 'PX', args.lease) or has_lapsed
end

even_if_full(base .. 'timers')
local failed, status = failed_start and open('calls', failed_start.id), 'done'
local is_late = args.watch and has_been_kept(args.watch) or failed_start and not is_unsettled(failed)
if is_late then status, failed, kept, pauses = 'late', nil, nil, nil end
if kept and is_nearly_full() then status, kept = 'full', nil end
if failed and failed_start.is_waiting then
  withdraw(failed)
elseif failed and (kept or pauses) then
  failed.is_settled = true
end
if kept then
  kept.place = kept.place or next_number()
  keep_failed(kept, message)
end
if pauses then
  local lane = open_lane(pauses.lane)
  lane.paused, lane.failure, lane.has_head_starts = true, pauses.failure, true
  if args.call then
    args.call.after_attempt = true
    add_call(message)
  end
end
return close({status = status})


--script scheduler/watch
-- Watch a call that is about to start, under the name `kept.origin`. Without `kept`, stop watching the call `name`.
-- Either way its worker is alive, so forget that it was kept as lost.
-- Returns 'done', 'full' if Redis has no room for it, or 'replayed' if it `may_be_replayed` and has been.
--include scheduler_failed
--include nearly_full
local name, task_id, kept, message = args.name, args.task_id, args.kept, ARGV[2]

even_if_full(base .. 'timers')
stop_watching(name)
forget_failed(task_id, name)
local status = args.may_be_replayed and redis.call('EXISTS', key('replayed', name)) == 1 and 'replayed'
  or kept and is_nearly_full() and 'full' or 'done'
if kept and status == 'done' then
  kept.place, kept.is_watched = next_number(), true
  redis.call('HSET', base .. 'watched', name, cjson.encode(kept) .. '\n' .. message)
  set_timer('K' .. name, now + args.lease)
end
save_timers()
save_records()
return status


--script scheduler/replay
-- Add a kept call as `add` does, and forget it, unless it is no longer the one that failed `at` that time.
-- A call that has paused its lane is there already, so it is only forgotten.
-- Returns as `close` does. The `status` is 'replayed' or 'gone'. A repeat is 'replayed' while its call is here.
-- The `state` is 'paused' if the call's lane is.
--include scheduler_add
local id, task_id, at, message = args.id, args.call.task_id, args.at, ARGV[2]

even_if_full(base .. 'timers')
local entry = key('failed', task_id)
local failed_at, origin, member, was_watched = unpack(redis.call('HMGET', entry, 'at', 'origin', 'member', 'was_watched'))
local reply = {status = (failed_at == at or open('calls', id)) and 'replayed' or 'gone'}
if failed_at == at then
  if was_watched then redis.call('SET', key('replayed', origin), 1, 'PX', digits(redis.call('PTTL', entry) + args.period)) end
  forget_failed(task_id)
  args.call.place, args.call.returns = string.match(member, '^%d+'), true
  local in_its_lane = open('calls', origin)
  if not (in_its_lane and in_its_lane.state == 'parked') then reply.nudge = add_call(message).nudge end
  reply.state = args.call.lane and open_lane(args.call.lane).paused and 'paused' or nil
end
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
