-- For the lane of the calls that have joined one holder. If that holder leaves no result, they follow another, which
-- is noted here as `new_leader`. With a `limit` above 0, that many may now go at once.
-- Returns {the task id that was last noted, or '', the slots to send}.
--include lane
local lane, new_leader, limit = open_lane(KEYS, ARGV), ARGV[3], ARGV[4]

even_if_full(lane.due)
if redis.call('EXISTS', lane.calls) == 0 then return {new_leader, {}} end
if new_leader ~= '' then redis.call('HSET', lane.calls, 'leader', new_leader) end
if limit ~= '0' then
  redis.call('HSET', lane.calls, 'limit', limit)
  fill_slots(lane)
end
return {redis.call('HGET', lane.calls, 'leader') or '', lane.handed}
