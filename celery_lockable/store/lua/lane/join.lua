-- Add a call at the back. If a copy of its message may reach a worker, a last key is the mark that keeps it out.
-- `accepted` is 1 for a call that cannot be refused, as its caller has gone on.
-- ARGV: ..., call, message, limit, most waiting, mark's ms, fresh, accepted
-- Result: 'joined', 'known', 'gone' (it has been and left) or 'full', and the slots to send
--include lane
local call, mark, accepted = ARGV[3], KEYS[7], ARGV[9] == '1'
if accepted then even_if_full(due) end

-- A broker or a result backend in the same Redis needs the last tenth, or the lanes could never drain.
local function nearly_full()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' or not string.find(info, 'maxmemory_policy:noeviction', 1, true) then return false end
  local function field(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
  local most = field('maxmemory')
  return most > 0 and field('used_memory') - field('mem_not_counted_for_evict') > most * 0.9
end

local marked = mark and redis.call('GET', mark)
if redis.call('HEXISTS', calls, call) == 1 then
  if mark and not marked then redis.call('SET', mark, call, 'PX', ARGV[7]) end
  return {'known', handed}
end
if marked == call or (marked and ARGV[8] ~= '1') then
  return {redis.call('HEXISTS', calls, marked) == 1 and 'known' or 'gone', handed}
end
if redis.call('LLEN', waiting) >= tonumber(ARGV[6]) then return {'full', handed} end
if not accepted and redis.call('HLEN', slots) >= tonumber(ARGV[5]) and nearly_full() then
  return redis.error_reply('OOM no more calls can wait in lanes, as over 90% of maxmemory is in use')
end

redis.call('HSET', calls, call, ARGV[4], 'limit', ARGV[5])
redis.call('RPUSH', waiting, digits(now) .. ':' .. call)
if mark then redis.call('SET', mark, call, 'PX', ARGV[7]) end
fill()
return {'joined', handed}
