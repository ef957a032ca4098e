-- End the call with this `task_id`, unless it has started. `request` makes a repeat win again. With `withdraws`, the
-- call `id` is removed unrecorded, as its caller could not publish it.
-- Returns as `close` does. The `status` is 'cancelled', 'started' or 'unknown'.
--include scheduler_runs
--include scheduler_close
local task_id, request = args.task_id, args.request

even_if_full(base .. 'timers')
local call = open('calls', args.id or redis.call('HGET', base .. 'ids', task_id) or '')
local earlier = call and call.earlier and open('calls', call.earlier)
local status = 'cancelled'
if not call or call.has_no_message then
  status = 'unknown'
elseif call.state == 'ending' and call.cancelled_by and (call.cancelled_by == request or call.job) then
  withdraw_job(call)
  call.cancelled_by = request
  hand_job(call)
elseif call.state == 'running' or call.state == 'ending' or (earlier and earlier.state == 'running' and not args.withdraws) then
  status = 'started'
elseif args.withdraws then
  stop_waiting(call)
  remove(call)
else
  call.cancelled_by = request
  end_unrun(call, 'cancelled')
end
finish_pending_work()
return close({status = status})
