-- A call that replaces others may take `ms` to come, so remember until then which call of its lane is the newest.
-- An `ms` of 0 says that it has come. Without a `lane`, nothing is noted. Returns a time of sending, on Redis's clock.
--include scheduler_records
local lane, task_id, ms = args.lane, args.task_id, args.ms

even_if_full(base .. 'timers')
if lane then
  local newest, expected = key('newest', lane), key('expected', lane)
  if ms > 0 then
    redis.call('SADD', expected, task_id)
    redis.call('SET', newest, '0 ', 'NX')
    for _, each in ipairs({newest, expected}) do
      if redis.call('PTTL', each) < ms then redis.call('PEXPIRE', each, digits(ms)) end
    end
  elseif redis.call('SREM', expected, task_id) == 1 and redis.call('EXISTS', expected) == 0 then
    redis.call('PEXPIRE', newest, args.lease)
  end
end
local sent = next_number()
save_records()
return sent
