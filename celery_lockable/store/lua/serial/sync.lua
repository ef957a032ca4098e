-- Write one worker's record, less any queue that another owns, and read everyone's. A record has `host`, `wants`,
-- `owns`, `full`, `running` and `faults`. A worker that wants and owns nothing leaves.
-- `joining` is 1 until this token is known to be listed; `previous` is the token that it replaces.
-- KEYS: leases, records, paused   ARGV: token, joining, previous, ms, record, channel to announce on or ''
-- Result: nothing if the lease is gone, else the clock in microseconds, the paused queues, {token, ms left, record}...
--include lease_set
even_if_full(leases)
local token, mine = ARGV[1], cjson.decode(ARGV[5])
if ARGV[2] == '1' then remove(ARGV[3]) end
local workers, deadlines = live()
if ARGV[2] ~= '1' and not workers[token] then return false end
workers[token] = nil

local taken, granted = {}, {}
for _, worker in pairs(workers) do
  for _, queue in ipairs(worker.owns) do taken[queue] = true end
end
for _, queue in ipairs(mine.owns) do
  if not taken[queue] then granted[#granted + 1] = queue end
end
mine.owns = granted

if #granted + #mine.wants > 0 then
  workers[token], deadlines[token] = mine, now + ARGV[4]
  put(token, mine, deadlines[token])
else
  remove(token)
end
expire()
if ARGV[6] ~= '' then redis.pcall('PUBLISH', ARGV[6], token) end

local listed = {}
for other, worker in pairs(workers) do
  listed[#listed + 1] = {other, deadlines[other] - now, cjson.encode(worker)}
end
return {digits(time[1] * 1000000 + time[2]), redis.call('SMEMBERS', KEYS[3]), listed}
