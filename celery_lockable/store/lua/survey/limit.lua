-- Returns how many threads wait for the limit `name`, when its back-off ends in microseconds or 0, and 1 if it is paused.
--include scheduler_records
local name = args.name

local start, limit = args.limits .. '{' .. name .. '}:', open_limit(name)
local threads, backs_off_until = 0, 0
if string.find(name, '^rate:') then
  threads = redis.call('ZCOUNT', start .. 'deadlines', digits(micros), '+inf')
  backs_off_until = tonumber(redis.call('HGET', start .. 'state', 'until')) or 0
else
  local stands_for_calls = limit.entry and is_live(start .. 'waiters', limit.entry, now)
  threads = redis.call('ZCOUNT', start .. 'waiters', '(' .. digits(now), '+inf') - (stands_for_calls and 1 or 0)
end
return {threads, backs_off_until > micros and backs_off_until or 0, limit.paused and 1 or 0}
