-- Write one worker's record, less any queue that another owns, and read everyone's. A record has `host`, `wants`,
-- `owns`, `full`, `running` and `faults`. A worker that wants and owns nothing leaves. It is `joining` until its token
-- is known to be listed, in place of `previous_token`. Unless `channel` is '', the change is announced there.
-- Returns nil if the lease is gone, else {the clock in microseconds, the paused queues, {{token, ms left, record}...}}.
--include lease_set
local leases, records, paused = unpack(KEYS)
local token, joining, previous_token, lease_ms = ARGV[1], ARGV[2] == '1', ARGV[3], ARGV[4]
local mine, channel = cjson.decode(ARGV[5]), ARGV[6]

local roster = open_lease_set(leases, records)
even_if_full(leases)
if joining then remove_lease(roster, previous_token) end
local workers, deadlines = live_leases(roster)
if not joining and not workers[token] then return false end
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
  workers[token], deadlines[token] = mine, roster.now + lease_ms
  put_lease(roster, token, mine, deadlines[token])
else
  remove_lease(roster, token)
end
close_lease_set(roster)
if channel ~= '' then redis.pcall('PUBLISH', channel, token) end

local listed = {}
for other, worker in pairs(workers) do
  listed[#listed + 1] = {other, deadlines[other] - roster.now, cjson.encode(worker)}
end
return {digits(roster.micros), redis.call('SMEMBERS', paused), listed}
