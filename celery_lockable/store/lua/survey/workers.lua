-- Returns each live worker of a `broker`, with the ms since it last checked in.
--include scheduler_records
local broker = args.broker

local found = redis.call('ZRANGEBYSCORE', key('workers', broker), digits(now), '+inf', 'WITHSCORES')
for i = 2, #found, 2 do found[i] = now + args.lease - found[i] end
return found
