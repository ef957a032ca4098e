--library task_lock
-- A task lock is a lease set of claims. It is held while any claim has `locks`.
-- A claim has the call's `id`, `task`, `mode` and `ticket`, and `host`, `since` and `state`:
--   sending, queued, period      under the call's ticket
--   held, running, finishing     under the token of one delivery to a worker
--   completed                    a delivery that must not run, as another with the same ticket has run
--   succeeded                    the mark of a success, which keeps the lock until the call's period is over
-- Under `lock_until="succeeded"`, a claim's mode is 'finished'. It may have the `digest` of the call's arguments, and the
-- mark has the result as its `value`, if that is small.
-- For operators, a retry's claim has its `attempt` and when the `first` was accepted, and a body's has `began_at`.
-- A claim is `revived` if its message reached a worker after the call's `queued` claim had gone.
--
-- A command whose reply is lost is sent again, and its first copy may arrive after any later command. So a delivery
-- numbers its tries to begin, and its claim has the latest `try`. Once the claim has gone, the key `let_go` says for a
-- lease that the delivery has ended.
--include lease_set

local function read_task_lock(leases, records)
  local lock = open_lease_set(leases, records)
  lock.claims, lock.deadlines = live_leases(lock)
  return lock
end

-- Read the lock in order to change it for a call that is already accepted. That must work even if Redis is full.
local function open_task_lock(leases, records)
  even_if_full(leases)
  return read_task_lock(leases, records)
end

local function is_with_worker(claim)
  return claim.state ~= 'sending' and claim.state ~= 'queued' and claim.state ~= 'period' and claim.state ~= 'succeeded'
end

local function has_begun(claim)
  return claim.state == 'running' or claim.state == 'finishing'
end

-- Return why a delivery must not run, or false if its claim is not `completed`.
local function why_completed(claim)
  return claim.state == 'completed' and (claim.cancelled and 'cancelled' or 'completed')
end

-- Return the token for a second delivery of a message that waits in the scheduler for the first to end.
local function stored_copy(ticket)
  return ticket .. ':copy'
end

-- Return the token of the mark of a success, if there is one.
local function find_success(lock)
  for token, claim in pairs(lock.claims) do
    if claim.state == 'succeeded' then return token end
  end
end

-- Return what another call is told of the holder with this token: see `Holder` in claims.py.
local function describe_holder(lock, token)
  local claim = lock.claims[token]
  return cjson.encode({claim.id, lock.deadlines[token] - lock.now, claim.task, claim.ticket, claim.mode, claim.state,
    claim.since, claim.digest or '', claim.value or '', claim.result_expires and claim.result_expires - lock.now})
end

-- Return the token of a success, or else of the locking claim that lasts longest, or nothing if the lock is free.
-- `for_new_call` passes over a claim that is `revoked`: see task_lock/mark_revoked.
local function find_holder(lock, for_new_call)
  local best
  for token, claim in pairs(lock.claims) do
    local counts = claim.locks and not (for_new_call and claim.revoked)
    if counts and (not best or lock.deadlines[token] > lock.deadlines[best]) then best = token end
  end
  return find_success(lock) or best
end

local function stop_locking(lock, ticket)
  for token, claim in pairs(lock.claims) do
    if claim.ticket == ticket and claim.locks then
      claim.locks = false
      put_lease(lock, token, claim)
    end
  end
end

-- The body under this token has ended: free the lock. The claim stays until the result is stored, in case the worker
-- dies first.
local function finish_body(lock, token)
  local mine = lock.claims[token]
  if not mine or mine.state == 'finishing' then return end
  mine.state = 'finishing'
  put_lease(lock, token, mine)
  stop_locking(lock, mine.ticket)
end

-- Return whether the call with this ticket is past being sent. A caller's script may be run a second time.
local function is_published(lock, ticket)
  for _, claim in pairs(lock.claims) do
    if claim.ticket == ticket and claim.state ~= 'sending' then return true end
  end
end

-- A sleeper is a name that calls await in the scheduler. The end of a run wakes the one with the lowest `score`.
local function add_sleeper(lock, sleepers, sleeper, score, lease_ms)
  if sleeper == '' then return end
  -- A sleeper also wakes by itself within a lease, and then leaves its entry behind.
  redis.call('ZREMRANGEBYSCORE', sleepers, '-inf', digits(lock.now - lease_ms))
  redis.call('ZADD', sleepers, digits(score), sleeper)
  redis.call('PEXPIRE', sleepers, lease_ms)
end

-- The key `index` leads from a task id to its lock, and lasts as long as the call's claim.
-- On a Cluster it is in another hash slot. The script is then given `leases` in its place, and leaves it to the caller.
local function index_call(lock, index, entry, ms)
  if index ~= lock.leases then redis.call('SET', index, entry, 'PX', ms) end
end

-- Return whether the index still names this call. A retry has the same id, and may have taken the key over.
local function is_indexed(lock, index, entry)
  return index ~= lock.leases and redis.call('GET', index) == entry
end


--library task_admission
--include task_lock

-- Read the arguments of an admission. `by` names this request, so that sending it twice is no conflict. `ms` is how
-- long the claim lasts. `shares_with` is the id of a holder that does not keep this call out, or * for any holder.
-- `record` is the claim as JSON, but for its `since`.
local function read_call(arguments)
  local ticket, by, shares_with, ms, record = unpack(arguments)
  return {ticket = ticket, by = by, shares_with = shares_with, ms = ms, record = record}
end

-- Return the claim that this same request has already made, if any.
local function own_claim(lock, call)
  local claim = lock.claims[call.ticket]
  return claim and claim.by == call.by and claim
end

-- Return the token of the claim that keeps this call out, if any.
local function find_obstacle(lock, call)
  local token = find_holder(lock, true)
  if not token or own_claim(lock, call) or call.shares_with == '*' then return false end
  return call.shares_with ~= lock.claims[token].id and token
end

-- Return what task_lock/admit tells a rejected call.
local function reject(lock, token)
  local claim = lock.claims[token]
  if not claim.seen and not is_with_worker(claim) then
    -- If the holder's publish fails, it must store that failure for this caller, who now has its id. A lock that is
    -- no longer than a lease skips the state 'sending', so the state does not tell whether the publish is over.
    even_if_full(lock.leases)
    claim.seen = true
    put_lease(lock, token, claim)
  end
  return describe_holder(lock, token)
end

-- Write the call's claim. Every accepted call comes here, so this encodes no JSON, and does not look for the last
-- deadline if the claim is the only one.
local function add_claim(lock, call)
  local earlier, deadline = own_claim(lock, call), digits(lock.now + call.ms)
  local start = '{"since":' .. digits(lock.now) .. (earlier and earlier.seen and ',"seen":true,' or ',')
  local id = call.shares_with == '*' and cjson.decode(call.record).id
  for _, claim in pairs(id and lock.claims or {}) do
    if claim.id == id then
      start = start .. '"first":' .. digits(claim.first or claim.since) .. ','
      break
    end
  end
  redis.call('HSET', lock.records, call.ticket, start .. string.sub(call.record, 2))
  redis.call('ZADD', lock.leases, deadline, call.ticket)
  if next(lock.claims) then return set_expiry(lock) end
  redis.call('PEXPIREAT', lock.leases, deadline)
  redis.call('PEXPIREAT', lock.records, deadline)
end


--script task_lock/admit
-- A caller takes the lock, unless it is held. Given a broker's `queue` and an `entry`, it also publishes the call.
-- `period_ms` is not 0 if a period is first taken for one lease. The key `unconfirmed` then keeps a copy of the claim
-- for the whole period, so that task_lock/sent can tell a claim that has lapsed from one that someone has unlocked.
-- Returns nil if it is admitted, else what `describe_holder` does.
--include task_admission
local leases, records, index, unconfirmed, queue = unpack(KEYS)
local call, index_entry, period_ms, entry = read_call(ARGV), ARGV[6], ARGV[7], ARGV[8]

local lock = read_task_lock(leases, records)
if is_published(lock, call.ticket) then return false end
local obstacle = find_obstacle(lock, call)
if obstacle then return reject(lock, obstacle) end
if queue then redis.call('LPUSH', queue, entry) end
add_claim(lock, call)
index_call(lock, index, index_entry, call.ms)
if period_ms ~= '0' then redis.call('SET', unconfirmed, redis.call('HGET', records, call.ticket), 'PX', period_ms) end
return false


--script task_lock/reject
-- Reject a call if the lock is held, without taking it if it is not. Returns what task_lock/admit does.
--include task_admission
local leases, records = unpack(KEYS)

local lock = read_task_lock(leases, records)
local holder = find_holder(lock, true)
return holder and reject(lock, holder) or false


--script task_lock/sent
-- Make the claim of a call that is now in the broker last `ms` from when it was taken, unless that is done already.
-- Given a broker's `queue` and an `entry`, first publish the call.
-- A period's claim that has lapsed meanwhile is put back, if the lock is still free: see task_lock/admit. Returns nil.
--include task_lock
local leases, records, index, unconfirmed, queue = unpack(KEYS)
local ticket, state, ms, lease_ms, entry = unpack(ARGV)

local lock, copy = read_task_lock(leases, records), redis.call('GET', unconfirmed)
if queue and not is_published(lock, ticket) then redis.call('LPUSH', queue, entry) end
even_if_full(leases)
local claim = lock.claims[ticket]
if copy then
  redis.call('DEL', unconfirmed)
  copy = cjson.decode(copy)
  if not claim and lock.now >= copy.since + lease_ms and not find_holder(lock) then claim = copy end
end
if not claim or claim.state ~= 'sending' then return end
claim.state = state
put_lease(lock, ticket, claim, claim.since + ms)
set_expiry(lock)
if index ~= leases then redis.call('PEXPIREAT', index, digits(claim.since + ms)) end


--script task_lock/withdraw
-- The call will never reach a worker: remove its claim.
-- Returns 1 if a duplicate was given its id while it was being sent, else 0.
--include task_lock
local leases, records, index, unconfirmed = unpack(KEYS)
local ticket, index_entry = unpack(ARGV)

local lock = open_task_lock(leases, records)
local claim = lock.claims[ticket]
remove_lease(lock, ticket)
redis.call('DEL', unconfirmed)
close_lease_set(lock)
if is_indexed(lock, index, index_entry) then redis.call('DEL', index) end
return claim and claim.seen and 1 or 0


--script task_lock/admit_message
-- A worker takes the lock for a message whose sender did not. The key `accepted` remembers that, so that another
-- delivery of the message is not taken for a duplicate call. It holds the latest delivery's name, or 'done'.
-- Returns what task_lock/admit does, or 'accepted' if an earlier delivery was, or 'completed' if that has also ended.
--include task_admission
local leases, records, accepted = unpack(KEYS)
local call = read_call(ARGV)
local delivery, redelivered, remember_ms = ARGV[6], ARGV[7] == '1', ARGV[8]

local lock = open_task_lock(leases, records)
local earlier = redis.call('GET', accepted)
if earlier == 'done' and redelivered then return 'completed' end

local was_accepted
if earlier then
  was_accepted = earlier ~= 'done' and not own_claim(lock, call) and (redelivered or find_obstacle(lock, call))
else
  -- Version 0.1 stored no `accepted` key, so there only the claim shows an earlier delivery.
  for _, claim in pairs(lock.claims) do
    was_accepted = was_accepted or (redelivered and claim.ticket == call.ticket)
  end
end

local obstacle = not was_accepted and find_obstacle(lock, call)
if obstacle then return reject(lock, obstacle) end
if not was_accepted then add_claim(lock, call) end
redis.call('SET', accepted, delivery, 'PX', remember_ms)
return was_accepted and 'accepted'


--script task_lock/receive
-- A worker takes over an admitted call, whoever else holds the lock by now.
-- `first_delivery` says that the message cannot be a copy, so all else under its ticket is an earlier call's.
-- Returns 'completed' if another delivery has completed this attempt, or 'cancelled', or else when the call was accepted.
--include task_lock
local leases, records, done, let_go, index = unpack(KEYS)
local ticket, token, id, task, mode, host, lease_ms = unpack(ARGV)
local locks, first_delivery = ARGV[8] == '1', ARGV[9] == '1'
local index_entry, eta, digest = ARGV[10], tonumber(ARGV[11]), ARGV[12] ~= '' and ARGV[12] or nil
local attempt = ARGV[13] ~= '1' and tonumber(ARGV[13]) or nil

local lock = open_task_lock(leases, records)
if redis.call('EXISTS', let_go) == 1 then return 'completed' end
local mine = lock.claims[token]
if mine then  -- this command was sent twice, so only renew the claim
  put_lease(lock, token, mine, lock.now + lease_ms)
  set_expiry(lock)
  if is_indexed(lock, index, index_entry) then index_call(lock, index, index_entry, lease_ms) end
  return why_completed(mine) or mine.since
end

local ended = redis.call('GET', done)
local cancelled = ended and string.find(ended, '^cancelled')
if first_delivery and not cancelled then
  ended = false
  redis.call('DEL', done)
  for other_token, earlier in pairs(lock.claims) do
    if earlier.ticket == ticket and is_with_worker(earlier) then
      earlier.ticket = other_token
      put_lease(lock, other_token, earlier)
    end
  end
end
local copy = lock.claims[stored_copy(ticket)]
local completed = ended or (copy and copy.state == 'completed' and copy.ticket == ticket)

if copy then
  remove_lease(lock, stored_copy(ticket))
  lock.claims[stored_copy(ticket)] = nil
end
local before = lock.claims[ticket] or {since = lock.now}
if lock.claims[ticket] then remove_lease(lock, ticket) end
if not completed then
  for _, other in pairs(lock.claims) do
    if other.ticket == ticket and not other.locks then locks = false end
  end
  local revived = not lock.claims[ticket] or nil
  put_lease(lock, token, {ticket = ticket, id = id, task = task, mode = mode, state = 'held', host = host,
    since = before.since, first = before.first, attempt = attempt, locks = locks, eta = eta, revived = revived,
    digest = digest}, lock.now + lease_ms)
  index_call(lock, index, index_entry, lease_ms)
end
close_lease_set(lock)
return cancelled and 'cancelled' or completed and 'completed' or before.since


--script task_lock/begin
-- Ask to start the body now. Returns a fence, or why not: 'lost', 'completed', 'cancelled',
-- 'busy' (another call runs) or 'wait' (another delivery or attempt of this call runs).
-- A call that `shares` a success gets {the fence, that holder} if there is one. It waits while that result is stored.
--include task_lock
local leases, records = unpack(KEYS)
local token, lease_ms, shares, try = ARGV[1], ARGV[2], ARGV[3] == '1', tonumber(ARGV[4])

local lock = open_task_lock(leases, records)
local mine = lock.claims[token]
if not mine then return 'lost' end
if mine.state == 'completed' then return why_completed(mine) end
-- A copy of a try that was refused, undone or followed by another must start nothing.
if try < (mine.try or 0) or (try == mine.try and mine.state ~= 'running') then return 'wait' end
mine.try = try

local success = shares and find_success(lock)
for other_token, other in pairs(lock.claims) do
  if other_token ~= token then
    local duplicate_delivery = other.ticket == mine.ticket and has_begun(other)
    local other_run = other.state == 'running' and other.mode == 'finished' and mine.mode == 'finished'
    local is_storing = success and other.state == 'finishing' and not lock.claims[success].value
    if duplicate_delivery or other_run or is_storing then
      put_lease(lock, token, mine)
      return other.id == mine.id and 'wait' or 'busy'
    end
  end
end

mine.state, mine.began_at = 'running', lock.now
put_lease(lock, token, mine, lock.now + lease_ms)
if mine.mode == 'started' then stop_locking(lock, mine.ticket) end
local fence = next_fence(records, lock.micros)
set_expiry(lock)
return success and {fence, describe_holder(lock, success)} or fence


--script task_lock/undo
-- Take back the `begin` of this `try`, even if that has yet to arrive, as another limit keeps the body from starting.
-- `relock` is for a "started" lock. Returns nil.
--include task_lock
local leases, records = unpack(KEYS)
local token, relock, try = ARGV[1], ARGV[2] == '1', tonumber(ARGV[3])

local lock = open_task_lock(leases, records)
local mine = lock.claims[token]
if not mine or try < (mine.try or 0) then return end
mine.try = try
if mine.state == 'running' then mine.state, mine.locks = 'held', mine.locks or relock end
put_lease(lock, token, mine)


--script task_lock/finish
-- The body has ended: see `finish_body`. Returns nil.
--include task_lock
local leases, records = unpack(KEYS)
local token = ARGV[1]

finish_body(open_task_lock(leases, records), token)


--script task_lock/succeed
-- The body has succeeded: mark that until the time `ends_at`, and free the rest of the lock as task_lock/finish does.
-- `record` is the mark as JSON. A second run does nothing, so it cannot undo an unlock. Returns nil.
--include task_lock
local leases, records = unpack(KEYS)
local token, record, ends_at, value = ARGV[1], cjson.decode(ARGV[2]), tonumber(ARGV[3]), ARGV[4]

local lock = open_task_lock(leases, records)
local mine = lock.claims[token]
if mine and mine.state == 'finishing' then return end
if ends_at > lock.now and not find_success(lock) then
  record.value = value ~= '' and value or nil
  put_lease(lock, record.ticket, record, ends_at)
  set_expiry(lock)
end
finish_body(lock, token)


--script task_lock/end
-- A worker lets go of a delivery. Returns a sleeper for the worker to wake, or ''. The ending is one of these:
--   done    Other deliveries of the message must not run. The key `done` remembers that for `ms`, or for `cancel_ms`
--           if the call was cancelled.
--   failed  As `done`, but another delivery may still run. It keeps no call out until then.
--   again   The message is back in the broker, and its lock may wait there for `ms`.
--   stored  As `again`, but the call waits in the scheduler. If it waits for a run to end, `sleeper` is what it awaits.
--   copy    As `stored`, and what it waits for may be another delivery of the same message.
--   died    The work is left to another delivery of the message.
--include task_lock
local leases, records, done, let_go, sleepers, index = unpack(KEYS)
local message_ticket, token, ending, ms, cancel_ms, sleeper, lease_ms, index_entry = unpack(ARGV)

-- Every script reads every claim, so a crowd of stored calls keeps only so many. Those claims still hold the lock.
local MOST_STORED_CLAIMS = 8

local lock = open_task_lock(leases, records)
local earlier_reply = redis.call('GET', let_go)
if earlier_reply then return earlier_reply end

local mine, has_duplicates, holders, is_running = lock.claims[token], false, 0, false
local is_over = ending == 'done' or ending == 'failed'
-- The two tickets differ once a later call has reused the task id: see task_lock/receive.
local ticket = mine and mine.ticket or message_ticket
remove_lease(lock, token)

for other_token, other in pairs(lock.claims) do
  if other_token ~= token then
    holders, is_running = holders + (other.locks and 1 or 0), is_running or has_begun(other)
  end
  if other_token ~= token and other.ticket == ticket then
    has_duplicates = true
    if is_over and other.state == 'held' then
      other.state, other.locks = ending == 'done' and 'completed' or 'held', false
      put_lease(lock, other_token, other)
    elseif is_over and not is_with_worker(other) then
      remove_lease(lock, other_token)
    end
  end
end

local will_return = mine and (ending == 'again' or ending == 'copy' or (ending == 'stored' and holders < MOST_STORED_CLAIMS))
local is_cancelled = (mine and mine.cancelled) or string.find(redis.call('GET', done) or '', '^cancelled')
-- A revived claim may be a late copy's, of a call that has run elsewhere. The broker will then deliver nothing.
if ending == 'again' and mine and mine.revived and not is_cancelled then ms = digits(math.min(ms, lease_ms)) end
if is_cancelled and is_over then
  redis.call('SET', done, 'cancelled', 'NX')
  redis.call('PEXPIRE', done, cancel_ms)
elseif is_cancelled and mine and ending ~= 'died' then
  -- The message is on its way somewhere, and `ms` is how long that may take.
  redis.call('SET', done, 'cancelled', 'NX', 'PX', ms)
  if redis.call('PTTL', done) < tonumber(ms) then redis.call('PEXPIRE', done, ms) end
elseif ending == 'done' and ticket == message_ticket then
  redis.call('SET', done, 1, 'PX', ms)
elseif mine and ending == 'copy' and (has_duplicates or mine.state == 'completed') then
  -- The claim stays, so that the other delivery can mark it as completed however long it is stored.
  mine.locks = false
  put_lease(lock, stored_copy(ticket), mine, lock.now + ms)
elseif will_return and mine.locks and not has_duplicates and ticket == message_ticket then
  mine.state = 'queued'
  put_lease(lock, ticket, mine, lock.now + ms)
end
close_lease_set(lock)

if is_indexed(lock, index, index_entry) and (is_over or not has_duplicates) then
  redis.call('PEXPIRE', index, (is_over or ending == 'died') and 0 or ms)
end

add_sleeper(lock, sleepers, sleeper, lock.now, lease_ms)
local to_wake = (not is_running or (mine and has_begun(mine))) and redis.call('ZPOPMIN', sleepers)[1] or ''
-- A call that was run eagerly ends as 'died', and leaves no key. At worst, a slow copy then acts as a dead worker does.
if ending ~= 'died' then redis.call('SET', let_go, to_wake, 'PX', lease_ms) end
return to_wake


--script task_lock/settle_message
-- Remember an accepted message for only one more lease, as the broker has let go of it. Returns nil.
local accepted = KEYS[1]
local delivery, lease_ms = unpack(ARGV)

if redis.call('GET', accepted) ~= delivery then return end
-- Deleting first makes a full Redis let the script go on.
redis.call('DEL', accepted)
redis.call('SET', accepted, 'done', 'PX', lease_ms)


--script task_lock/cancel
-- Free the lock of a call that has not begun. If `ms` is not 0, also keep the call from running for that long, through
-- the key `done`. With 0, the scheduler has seen to that. `must_be_here` is for a call whose claim shows that it
-- waits. Returns 1 if the call is cancelled, else 0.
--include task_lock
local leases, records, done = unpack(KEYS)
local ticket, task_id, request, ms, must_be_here = unpack(ARGV)

local lock, receipt = open_task_lock(leases, records), 'cancelled ' .. request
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
  if claim.ticket == ticket and (not is_with_worker(claim) or token == stored_copy(ticket)) then
    remove_lease(lock, token)
  elseif claim.ticket == ticket then
    claim.locks = false
    if ms ~= '0' then claim.state, claim.cancelled = 'completed', true end
    put_lease(lock, token, claim)
  end
end
close_lease_set(lock)
return 1


--script task_lock/evict
-- An operator frees the lock by force. `holds` names the claims to remove, each as "<since>:<token>".
-- If the lock has any other claim, it has changed hands, and nothing is removed.
-- Returns 1 if it removed a claim, else 0.
--include task_lock
local leases, records = unpack(KEYS)
local holds = ARGV

local lock = open_task_lock(leases, records)
local is_named = {}
for _, hold in ipairs(holds) do is_named[hold] = true end
for token, claim in pairs(lock.claims) do
  if not is_named[digits(claim.since) .. ':' .. token] then return 0 end
end
for token in pairs(lock.claims) do remove_lease(lock, token) end
close_lease_set(lock)
return next(lock.claims) and 1 or 0


--script task_lock/follow
-- Ask whether the call `task_id` is still under way. If so, have its end wake the calls that await `sleeper`,
-- unless that is ''.
-- Returns 1 if it is, 0 if it has no claim, or 2 if its claim is a period's, which says nothing of its end.
--include task_lock
local leases, records, sleepers = unpack(KEYS)
local task_id, sleeper, lease_ms = unpack(ARGV)

local lock = open_task_lock(leases, records)
for _, claim in pairs(lock.claims) do
  if claim.id == task_id and claim.state ~= 'completed' and claim.state ~= 'succeeded' then
    if claim.state == 'period' then return 2 end
    -- This sleeper goes before those that wait to run, of which an end wakes only one.
    add_sleeper(lock, sleepers, sleeper, lock.now - lease_ms / 2, lease_ms)
    return 1
  end
end
return 0


--script task_lock/holder
-- Look at the lock. Returns nil if it is free, else what `describe_holder` does.
--include task_lock
local leases, records = unpack(KEYS)

local lock = read_task_lock(leases, records)
local token = find_holder(lock)
return token and describe_holder(lock, token) or false


--script task_lock/mark_revoked
-- Mark a call that was revoked too late to cancel, or whose failure is stored. No new call may be given its id.
-- Its claim stays until its body has stopped, so the new call of a "finished" lock still waits for that. Returns nil.
--include task_lock
local leases, records = unpack(KEYS)
local task_id = ARGV[1]

local lock = open_task_lock(leases, records)
for token, claim in pairs(lock.claims) do
  if claim.id == task_id and claim.state == 'period' then
    remove_lease(lock, token)
  elseif claim.id == task_id and claim.state ~= 'succeeded' then
    claim.revoked = true
    put_lease(lock, token, claim)
  end
end
close_lease_set(lock)


--script task_lock/next_sleeper
-- Take the next sleeper, once the worker has woken the one that task_lock/end named. Returns it, or nil.
local sleepers = KEYS[1]

return redis.call('ZPOPMIN', sleepers)[1]


--script task_lock/result_expiry
-- Note that the result of a period's holder expires in `ms`, so that a later duplicate does not wait for it.
-- Returns nil.
--include task_lock
local leases, records = unpack(KEYS)
local holder_id, ms = unpack(ARGV)

local lock = open_task_lock(leases, records)
for token, claim in pairs(lock.claims) do
  if claim.id == holder_id and claim.mode == 'period' then
    claim.result_expires = lock.now + ms
    put_lease(lock, token, claim)
  end
end


--script task_lock/unlock
-- Let new calls in. A worker's claim stays, so that a "finished" run is not overlapped.
-- Returns 1 if the lock was held, else 0.
--include task_lock
local leases, records = unpack(KEYS)

local lock = open_task_lock(leases, records)
local held = find_holder(lock)
for token, claim in pairs(lock.claims) do
  if not is_with_worker(claim) then
    remove_lease(lock, token)
  else
    claim.locks = false
    put_lease(lock, token, claim)
  end
end
close_lease_set(lock)
return held and 1 or 0
