-- Returns 1 if a worker of this `broker`, which reads these `queues`, has anything to do. Otherwise it returns nil.
-- That is so if one of its queues has calls, if its broker has jobs, or if a timer is so late that nobody keeps time.
--include scheduler_records
local _, due = first_of(base .. 'timers')
if due and now > due + 2 * GRACE_MS then return 1 end
local brokers = redis.call('SMEMBERS', key('workers:brokers', args.broker))
table.insert(brokers, args.broker)
for _, broker in ipairs(brokers) do
  if redis.call('EXISTS', key('to-record', broker), key('to-publish', broker)) > 0 then return 1 end
  for _, queue in ipairs(args.queues) do
    if redis.call('HEXISTS', base .. 'queues', broker .. '/' .. queue) == 1 then return 1 end
  end
end
