-- List parked calls from the index `first` on. It stops early after reading a megabyte.
-- Returns {the next index, or 0 at the end; the first call's position; 1 if the lane is paused; the heads of the calls
-- that have a slot; and for each parked call, {when it was parked, its message's head}}.
--include lane_search
local lane = open_lane(KEYS, ARGV)
local first, most = tonumber(ARGV[3]), tonumber(ARGV[4])

local found, bytes, index = {}, 0, first
for _, entry in ipairs(redis.call('LRANGE', lane.waiting, digits(first), digits(first + most - 1))) do
  if bytes > 1000000 then break end
  local parked_ms, call = string.match(entry, '^(%d+):(.*)')
  if not is_cancelled(lane, call) then found[#found + 1] = {parked_ms, head_of(lane, call)} end
  index, bytes = index + 1, bytes + redis.call('HSTRLEN', lane.calls, call)
end
local next_index = index < redis.call('LLEN', lane.waiting) and index or 0
return {next_index, #found > 0 and position_at(lane, first) or 0, is_paused(lane) and 1 or 0, slot_heads(lane), found}
