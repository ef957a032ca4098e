-- A worker stops serving these `queues`.
-- Returns as `close` does. `nudges` lists the queues that have calls and now no worker, and so need a message.
--include scheduler_close
local queues = args.serves

even_if_full(base .. 'timers')
local nudges = {}
for _, queue in ipairs(queues) do
  redis.call('ZREM', key('workers', queue), args.worker)
  redis.call('ZREM', key('workers:idle', queue), args.worker)
  if args.is_final and redis.call('HEXISTS', base .. 'queues', queue) == 1 and not has_workers(queue) then
    redis.call('HSET', base .. 'nudged', queue, digits(now))
    nudges[#nudges + 1] = queue
  end
  queues_to_wake[queue] = true
end
if args.is_final then redis.call('PEXPIRE', key('workers:last-step', args.worker), args.lease) end
return close({nudges = nudges})
