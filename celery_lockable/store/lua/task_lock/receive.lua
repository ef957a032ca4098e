-- A worker takes over an admitted call, whoever else holds the lock by now.
-- `fresh` says that the message cannot be a copy, so all else under its ticket is an earlier call's.
-- KEYS: leases, records, done   ARGV: ticket, token, id, task, mode, host, ms, locks, fresh
-- Result: 0 if this attempt has been completed
--include task_lock
even_if_full(leases)
local ticket, locks = ARGV[1], ARGV[8] == '1'
if ARGV[9] == '1' then
  redis.call('DEL', KEYS[3])
  for token, earlier in pairs(claims) do
    if earlier.ticket == ticket and token ~= ARGV[2] and with_worker(earlier) then
      earlier.ticket = token
      put(token, earlier)
    end
  end
end
local completed = redis.call('EXISTS', KEYS[3]) == 1

remove(ticket)
if not completed then
  for _, twin in pairs(claims) do
    if twin.ticket == ticket and not twin.locks then locks = false end
  end
  put(ARGV[2], {ticket = ticket, id = ARGV[3], task = ARGV[4], mode = ARGV[5], state = 'held', host = ARGV[6],
    since = claims[ticket] and claims[ticket].since or now, locks = locks}, now + ARGV[7])
end
expire()
return completed and 0 or 1
