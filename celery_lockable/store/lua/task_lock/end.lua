-- A worker lets go of a delivery. 'done' discards its twins and is remembered for `ms`. 'again' means that the
-- message is back in the broker, where its lock may wait for `ms`. 'died' leaves the work to a twin.
-- KEYS: leases, records, done   ARGV: ticket, token, ending, ms
--include task_lock
even_if_full(leases)
local mine, ending, twins = claims[ARGV[2]], ARGV[3], false
local ticket = mine and mine.ticket or ARGV[1]  -- they differ once a later call has reused the task id
remove(ARGV[2])

for token, twin in pairs(claims) do
  if token ~= ARGV[2] and twin.ticket == ticket then
    twins = true
    if ending == 'done' and twin.state == 'held' then
      twin.state, twin.locks = 'completed', false
      put(token, twin)
    elseif ending == 'done' and not with_worker(twin) then
      remove(token)
    end
  end
end

if ending == 'done' and ticket == ARGV[1] then
  redis.call('SET', KEYS[3], 1, 'PX', ARGV[4])
elseif ending == 'again' and mine and mine.locks and not twins and ticket == ARGV[1] then
  mine.state = 'queued'
  put(ticket, mine, now + ARGV[4])
end
expire()
