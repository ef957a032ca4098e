-- Returns how many threads wait for the limit `name`, and when its back-off ends, in microseconds, or 0.
--include scheduler_records
local name = args.name

local start, entry = args.limits .. '{' .. name .. '}:', open_limit(name).entry
if string.find(name, '^rate:') then
  local backs_off_until = tonumber(redis.call('HGET', start .. 'state', 'until')) or 0
  return {redis.call('ZCOUNT', start .. 'deadlines', digits(micros), '+inf'), backs_off_until > micros and backs_off_until or 0}
end
local stands_for_calls = entry and is_live(start .. 'waiters', entry, now)
return {redis.call('ZCOUNT', start .. 'waiters', '(' .. digits(now), '+inf') - (stands_for_calls and 1 or 0), 0}
