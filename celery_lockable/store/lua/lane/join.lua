-- Add a call at the back, or `at_front`. An `already_accepted` call is not refused for lack of memory, as its caller has gone on.
-- Returns {status, the slots to send}. The status is 'joined', 'known', 'gone' (it has been and left) or 'full'.
--include lane_entry
local lane, dedup_key = open_lane(KEYS, ARGV), KEYS[8]
local call, message, limit, max_waiting, dedup_ms = unpack(ARGV, 3)
local first_delivery, already_accepted = ARGV[8] == '1', ARGV[9] == '1'
local task_id, at_front = ARGV[10], ARGV[11] == '1'

local function would_wait()
  return redis.call('HLEN', lane.slots) >= tonumber(limit) or is_paused(lane)
end

if already_accepted then even_if_full(lane.due) end
local copy = find_copy(lane, call, dedup_key, dedup_ms, first_delivery)
if copy then return {copy, {}} end
if redis.call('LLEN', lane.waiting) >= tonumber(max_waiting) then return {'full', {}} end
if not already_accepted and would_wait() and is_nearly_full() then return refuse_for_memory() end

redis.call('HSET', lane.calls, 'limit', limit)
-- The list must stay in order of time, so a call at the front gets the time of the one behind it.
local parked_ms = at_front and string.match(redis.call('LINDEX', lane.waiting, 0) or '', '^%d+')
local entry = store_call(lane, call, message, task_id, dedup_key, dedup_ms, parked_ms)
redis.call(at_front and 'LPUSH' or 'RPUSH', lane.waiting, entry)
fill_slots(lane)
return {'joined', lane.handed}
