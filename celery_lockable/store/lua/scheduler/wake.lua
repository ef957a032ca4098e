-- What some calls await has ended. Wake the first of them, or `all`. `leader` says whom joined calls now follow.
-- Returns as `close` does.
--include scheduler_close
local awaits, all, leader = args.awaits, args.all, args.leader

even_if_full(base .. 'timers')
if leader and redis.call('EXISTS', key('awaiting', awaits)) == 1 then redis.call('HSET', base .. 'leaders', awaits, leader) end
wake_awaiting(awaits, all)
finish_pending_work()
return close({})
