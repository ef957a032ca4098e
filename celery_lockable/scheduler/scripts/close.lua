--library scheduler_close
-- How every script of the scheduler ends: it finishes what is pending, wakes workers, and writes its records back.
-- Each event wakes one worker, so Redis's work does not grow with their number. A wake-up may be lost, as each worker
-- also asks every second.
--include scheduler_calls
-- Return whether the script's caller hears of this queue, or broker, in the reply.
local function is_in_the_reply(name)
  for _, list in ipairs({args.serves or {}, args.queues or {}, args.serial_queues or {}, args.brokers or {}}) do
    for _, each in ipairs(list) do
      if each == name then return true end
    end
  end
  return false
end

-- Wake one of a queue's `idle` workers, which found nothing to do there, and return its name. A worker's score is 0 if
-- it had a free pool slot, else 1.
local function wake_a_worker(queue, must_be_free)
  local idle = key('workers:idle', queue)
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', idle, 0, must_be_free and 0 or 1, 'LIMIT', 0, AT_ONCE)) do
    if worker ~= args.worker or not is_in_the_reply(queue) then
      redis.call('ZREM', idle, worker)
      local listeners = redis.pcall('PUBLISH', key('wake', worker), queue)
      if type(listeners) == 'number' and listeners > 0 then return worker end
    end
  end
end

local function has_work(queue)
  return redis.call('EXISTS', key('ready', queue), key('to-record', queue), key('to-publish', queue)) > 0
end

-- Choose the timekeeper, the one worker that waits for the earliest timer. Return the ms until that timer, if the
-- script's caller is chosen. If it must wake a worker for that, it tries those of `queue`, and then all of `broker`.
local function choose_timekeeper(can_keep_time, queue, broker)
  local _, due = first_of(base .. 'timers')
  if not (due or args.worker) then return end
  local saved = redis.call('HMGET', base .. 'state', 'timekeeper', 'timekeeper_at')
  local keeper, wakes_at = saved[1], tonumber(saved[2]) or 0
  if not due then
    -- Later scripts rely on `wakes_at`, and a worker forgets its time with each step. So it hears it again, or resigns.
    if keeper ~= args.worker then return end
    if can_keep_time and wakes_at > now then return wakes_at - now end
    redis.call('HSET', base .. 'state', 'timekeeper', '', 'timekeeper_at', 0)
    return
  end
  if keeper == args.worker or now > wakes_at + LATE_MS then keeper = nil end
  if keeper and wakes_at <= math.max(due, now) then return end
  if can_keep_time then
    keeper = args.worker
  elseif not keeper or redis.pcall('PUBLISH', key('wake', keeper), '') == 0 then
    keeper = queue and wake_a_worker(queue) or broker and wake_a_worker(broker)
  end
  -- A worker that is woken has yet to learn of the timer, so it counts as due now.
  redis.call('HSET', base .. 'state', 'timekeeper', keeper or '', 'timekeeper_at', keeper and digits(can_keep_time and math.max(due, now) or now) or 0)
  return can_keep_time and math.max(due - now, 0) or nil
end

local function finish_pending_work()
  fill_lanes()
  close_limits()
  save_timers()
end

-- Return any group that the script has met, itself or by one of its calls. Its workers can keep time.
local function any_group()
  for _, group in pairs(opened.groups) do
    if group then return group end
  end
  for _, call in pairs(opened.calls) do
    if call then return group_of(call) end
  end
end

-- Wake workers and write the records back. Call `finish_pending_work` first.
local function write_back(reply, can_keep_time)
  for queue in pairs(queues_to_wake) do
    if has_work(queue) then wake_a_worker(queue) end
  end
  local group = any_group() or {}
  reply.timer_in = choose_timekeeper(can_keep_time, args.queues and args.queues[1] or group.served_by, args.broker or group.broker)
  save_records()
  reply.handed, reply.now = handed, now
  table.insert(handed_messages, 1, cjson.encode(reply))
  return handed_messages
end

-- End the script. Return {the reply as JSON, then the message of each call in its `handed`}.
local function close(reply)
  finish_pending_work()
  return write_back(reply)
end
