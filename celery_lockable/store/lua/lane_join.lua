-- Add a call at the back. If a copy of its message may reach a worker, a sixth key is the mark that keeps it out.
-- ARGV: ..., call, message, limit, most waiting[, mark's ms, fresh]
-- Result: 'joined', 'known', 'gone' (it has been and left) or 'full', and the slots to send
--include lane_shared
local call = ARGV[3]
local marked = KEYS[6] and redis.call('GET', KEYS[6])
if redis.call('HEXISTS', calls, call) == 1 then return {'known', handed} end
if marked == call or (marked and ARGV[8] ~= '1') then
  return {redis.call('HEXISTS', calls, marked) == 1 and 'known' or 'gone', handed}
end
if redis.call('LLEN', waiting) >= tonumber(ARGV[6]) then return {'full', handed} end

redis.call('HSET', calls, call, ARGV[4], 'limit', ARGV[5])
redis.call('RPUSH', waiting, digits(now) .. ':' .. call)
if KEYS[6] then redis.call('SET', KEYS[6], call, 'PX', ARGV[7]) end
fill()
return {'joined', handed}
