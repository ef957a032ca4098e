-- As task_lock/admit, for a period that is first taken for one lease. The key `unconfirmed` keeps a copy of the claim
-- for the whole period. So task_lock/sent can tell a claim that has lapsed from one that someone has unlocked.
-- Returns what task_lock/admit does.
--include call_index
--include task_admission
local leases, records, index, unconfirmed = unpack(KEYS)
local call, index_entry, period_ms = read_call(ARGV), ARGV[6], ARGV[7]

local lock = open_task_lock(leases, records)
local obstacle = find_obstacle(lock, call)
if obstacle then return reject(lock, obstacle) end
add_claim(lock, call)
index_call(lock, index, index_entry, call.ms)
redis.call('SET', unconfirmed, redis.call('HGET', records, call.ticket), 'PX', period_ms)
return false
