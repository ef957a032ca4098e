-- Let no call take the limit `name` while it is `paused`, or end that. Threads may take it all the same.
-- Returns as `close` does. The `status` is 'changed' or 'same'.
--include scheduler_close
local name, paused = args.name, args.paused

even_if_full(base .. 'timers')
local limit = open_limit(name)
local has_changed = paused ~= (limit.paused or false)
limit.paused = paused or nil
if limit.need then look_again(limit.need) end
finish_pending_work()
return close({status = has_changed and 'changed' or 'same'})
