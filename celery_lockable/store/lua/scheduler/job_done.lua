-- A job for the call `id` is done: its message is published, or its ending is recorded. For a call whose worker died
-- under `token`, `again` says that it must run again instead. `failed` leaves the job to a worker.
-- Returns as `close` does.
--include scheduler_runs
--include scheduler_close
local id, kind, token = args.id, args.kind, args.token

even_if_full(base .. 'timers')
local call = open('calls', id)
-- A message may be used up before its publisher reports, and by then the call may have a job for the next one.
local is_last_copy = call and call.out and not call.job and (call.copies or 0) <= args.copies + 1
local is_current = call and call.token == token and (kind == 'record') == (call.state == 'ending') and (kind == 'record' or is_last_copy)
if not is_current then
  -- The call has moved on.
elseif args.failed then
  post_job(call)
elseif kind == 'publish' then
  withdraw_job(call)
  -- No worker takes such a call from Redis, so only another message makes up for one that is purged or lost.
  if group_of(call).route ~= 'taken' then set_timer('J' .. id, now + args.period + args.lease) end
elseif args.again and call.why == 'died' then
  withdraw_job(call)
  call.state = 'delayed'
  count_redelivery(call)
  run_again(call)
elseif not args.again then
  if call.why == 'died' and not call.replaced then  -- its worker may yet report that the body never began
    redis.call('ZADD', base .. 'given-up', digits(now), token)
    redis.call('ZREMRANGEBYRANK', base .. 'given-up', 0, -1001)
    redis.call('PEXPIRE', base .. 'given-up', digits(math.max(args.period, args.lease)))
  end
  remove(call)
end
finish_pending_work()
return close({})
