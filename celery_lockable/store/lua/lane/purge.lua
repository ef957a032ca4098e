-- Move the first waiting calls to the shard's `purged` hash, where they cannot start and are not yet forgotten.
-- A repeat moves more, and loses none, as the caller works from the hash. Calls parked after `cutoff_ms` stay; ''
-- stands for now. Returns {cutoff_ms, how many were moved}.
--include lane
local lane, purged = open_lane(KEYS, ARGV), KEYS[8]
local cutoff_ms, max_calls, max_bytes = tonumber(ARGV[3]) or lane.now, tonumber(ARGV[4]), tonumber(ARGV[5])

even_if_full(lane.due)
local moved, bytes = 0, 0
while moved < max_calls and bytes < max_bytes do
  local parked, call = string.match(redis.call('LINDEX', lane.waiting, 0) or '', '^(%d+):(.*)')
  if not call or tonumber(parked) > cutoff_ms then break end
  local message = redis.call('HGET', lane.calls, call)
  redis.call('LPOP', lane.waiting)
  redis.call('HDEL', lane.calls, call)
  if not unmark(lane, call) and message then redis.call('HSET', purged, member(lane, call), message) end
  moved, bytes = moved + 1, bytes + #(message or '')
end
if is_paused(lane) then fill_slots(lane) end  -- which only tidies up
return {cutoff_ms, moved}
