-- Ask whether the call `task_id` is still under way. If so, have its end wake the calls that await `sleeper`, unless that is ''.
-- Returns 1 if it is, 0 if it has no claim, or 2 if its claim is a period's, which says nothing of its end.
--include task_lock
local leases, records, sleepers = unpack(KEYS)
local task_id, sleeper, lease_ms = unpack(ARGV)

local lock = open_task_lock(leases, records)
even_if_full(leases)
for _, claim in pairs(lock.claims) do
  if claim.id == task_id and claim.state ~= 'completed' then
    if claim.state == 'period' then return 2 end
    if sleeper ~= '' then
      -- It goes before those that wait to run, of which an end wakes only one: see task_lock/end.
      redis.call('ZREMRANGEBYSCORE', sleepers, '-inf', digits(lock.now - lease_ms))
      redis.call('ZADD', sleepers, digits(lock.now - lease_ms / 2), sleeper)
      redis.call('PEXPIRE', sleepers, lease_ms)
    end
    return 1
  end
end
return 0
