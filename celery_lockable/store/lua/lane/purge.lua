-- Move the first waiting calls to the shard's `purged` hash, where they cannot start and are not yet forgotten.
-- A repeat moves more, and loses none: the caller works from the hash.
-- KEYS: ..., purged   ARGV: ..., the last ms of parking to purge or '' for now, most calls, most bytes
-- Result: that ms, and how many were moved
--include lane
even_if_full(due)
local cutoff, moved, bytes = tonumber(ARGV[3]) or now, 0, 0
while moved < tonumber(ARGV[4]) and bytes < tonumber(ARGV[5]) do
  local parked, call = string.match(redis.call('LINDEX', waiting, 0) or '', '^(%d+):(.*)')
  if not call or tonumber(parked) > cutoff then break end
  local message = redis.call('HGET', calls, call)
  redis.call('LPOP', waiting)
  redis.call('HDEL', calls, call)
  if message then redis.call('HSET', KEYS[7], member(call), message) end
  moved, bytes = moved + 1, bytes + #(message or '')
end
return {cutoff, moved}
