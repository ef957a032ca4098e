-- A call with an ETA may take `ms` to come, so remember until then which call is the newest. An `ms` of 0 says that
-- it has come. `expected` is the set of such calls' ids. Returns nil.
local newest, expected = unpack(KEYS)
local task_id, ms, lease_ms = unpack(ARGV)

if ms == '0' then
  if redis.call('SREM', expected, task_id) == 1 and redis.call('EXISTS', expected) == 0 then
    redis.call('PEXPIRE', newest, lease_ms)
  end
  return
end
redis.call('SREM', expected, task_id)  -- which makes a full Redis let the script go on
redis.call('SADD', expected, task_id)
redis.call('SET', newest, '0 ', 'NX')
for _, key in ipairs({newest, expected}) do
  if redis.call('PTTL', key) < tonumber(ms) then redis.call('PEXPIRE', key, ms) end
end
