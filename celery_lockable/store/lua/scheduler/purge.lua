-- End some of the calls that were parked in a lane, or in a burst under its key, by the time `before` (at first, now).
-- The calls that an interrupted purge has not recorded are handed out again first.
-- Returns as `close` does, with that `before`.
--include scheduler_lanes
--include scheduler_close
local name, before = args.lane, args.before or next_number()

even_if_full(base .. 'timers')
local lane, bytes = open_lane(name), 0
local ids = redis.call('ZRANGE', key('purged', name), 0, BATCH - 1)
if not ids[1] then ids = redis.call('ZRANGEBYSCORE', key('parked', name), '-inf', before, 'LIMIT', 0, BATCH) end
for _, id in pairs(args.before and {} or lane.bursts) do table.insert(ids, 1, id) end
for _, id in ipairs(ids) do
  local call = open('calls', id)
  if not call then
    lane.parked = lane.parked - redis.call('ZREM', key('parked', name), id)
    lane.endings = lane.endings - redis.call('ZREM', key('purged', name), id)
  elseif bytes < 1000000 or call.why == 'burst' then
    if call.state == 'ending' then
      withdraw_job(call)
      hand_job(call)
    else
      end_unrun(call, 'purged')
    end
    bytes = bytes + #handed_messages[#handed_messages]
  end
end
finish_pending_work()
return close({before = before, unfinished = #ids > 0})
