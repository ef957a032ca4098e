-- Report the end of one start, outside a worker's step: see `end_start`. `message`, if given, replaces the stored one.
-- Returns as `close` does, with the `status` that `end_start` gives.
--include scheduler_runs
--include scheduler_close
local report, message = args.report, ARGV[2]

even_if_full(base .. 'timers')
local call = running_call(report.token)
if call and call.state == 'running' then
  if message ~= '' then redis.call('HSET', base .. 'messages', call.name, message) end
  if report.leader then redis.call('HSET', base .. 'leaders', report.awaits, report.leader) end
end
local status = end_start(report)
if report.leader and redis.call('EXISTS', key('awaiting', report.awaits)) == 0 then
  redis.call('HDEL', base .. 'leaders', report.awaits)
end
finish_pending_work()
return close({status = status})
