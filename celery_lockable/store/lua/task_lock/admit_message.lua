-- A worker takes the lock for a message whose sender did not. The key `accepted` remembers that, so that another
-- delivery of the message is not taken for a duplicate. It holds the latest delivery's name, or 'done'.
-- KEYS: ..., accepted   ARGV: ..., this delivery's name, 1 if the broker says that it is redelivered, ms to remember
-- Result: as task_admit, or 'accepted' if an earlier delivery was, or 'completed' if that one has also ended
--include task_admission
even_if_full(leases)
local earlier, redelivered = redis.call('GET', KEYS[3]), ARGV[11] == '1'
if earlier == 'done' and redelivered then return 'completed' end

local was_accepted
if earlier then
  was_accepted = earlier ~= 'done' and not repeated and (redelivered or obstacle())
else  -- a worker of the first release leaves only its claim
  for _, claim in pairs(claims) do
    was_accepted = was_accepted or (redelivered and claim.ticket == ticket)
  end
end

local result = was_accepted and 'accepted' or admit()
if type(result) ~= 'table' then redis.call('SET', KEYS[3], ARGV[10], 'PX', ARGV[12]) end
return result
