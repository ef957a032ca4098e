-- Free the lock of a call that has not begun. If `ms` is not 0, also keep the call from running for that long, through
-- the key `done`. Without that, the scheduler has done so. `must_be_here` is for a call whose claim shows that it waits.
-- Returns 1 if the call is cancelled, else 0.
--include task_lock
local leases, records, done = unpack(KEYS)
local ticket, task_id, request, ms, must_be_here = unpack(ARGV)

local lock, receipt = open_task_lock(leases, records), 'cancelled ' .. request
even_if_full(leases)
if ms ~= '0' then
  local earlier, is_here = redis.call('GET', done), false
  if earlier then return earlier == receipt and 1 or 0 end
  for _, claim in pairs(lock.claims) do
    if claim.id == task_id and has_begun(claim) then return 0 end
    is_here = is_here or (claim.ticket == ticket and claim.state ~= 'completed')
  end
  if must_be_here == '1' and not is_here then return 0 end
  redis.call('SET', done, receipt, 'PX', ms)
end

for token, claim in pairs(lock.claims) do
  if claim.ticket == ticket and (not is_with_worker(claim) or token == parked_copy(ticket)) then
    remove_lease(lock, token)
  elseif claim.ticket == ticket then
    claim.locks = false
    -- A worker of version 0.1 knows only the state, and discards the call.
    if ms ~= '0' then claim.state, claim.cancelled = 'completed', true end
    put_lease(lock, token, claim)
  end
end
close_lease_set(lock)
return 1
