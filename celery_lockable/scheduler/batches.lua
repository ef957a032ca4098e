--library open_batches
-- A batch is a call with a count of `items`. While it takes more, it has a `batch`, the hash `batches` has it under
-- that batch's key, and the string `batch:CALL` gathers its later callers' contributions. batches.py reads them.
--include scheduler_records
local function find_batch(batch_key)
  return open('calls', redis.call('HGET', base .. 'batches', batch_key) or '')
end

-- Let no more items into a call, if it is a batch. Its stored message becomes a star, and then as "<length>:<text>"
-- its first caller's message and each later caller's contribution.
local function close_batch(call)
  if not call.batch then return end
  redis.call('HDEL', base .. 'batches', call.batch.key)
  local later = redis.call('GET', key('batch', call.name))
  if later then
    local first = redis.call('HGET', base .. 'messages', call.name) or ''
    redis.call('HSET', base .. 'messages', call.name, '*' .. #first .. ':' .. first .. later)
    redis.call('DEL', key('batch', call.name))
  end
  call.batch = nil
end


--library scheduler_batches
-- How a batch begins and fills. `describe_contribution` in batches.py has the fields of each `batch` here.
--include scheduler_lanes
-- A batch is full, or the next call does not fit in it. It takes no more items, and is due now.
local function end_batch(call)
  close_batch(call)
  if call.why == 'batch' then stop_gathering(call) end
end

-- Return the reply to the caller that has put the latest items in a batch. End the batch if they have filled it.
local function answer_for_batch(call, status)
  if call.items >= args.batch.size then end_batch(call) end
  return {status = status, burst_id = call.task_id, is_closed = not call.batch, due_in = call.why == 'batch' and call.due_at - now or 0}
end

local function fits_in(call, batch)
  return call.batch.kind == batch.kind and call.items + batch.items <= batch.size and call.batch.bytes + batch.bytes <= batch.most_bytes
end

local function join_batch(call, batch, message)
  local contribution = batch.label .. string.sub(message, (string.find(message, '\n', 1, true)))
  redis.call('APPEND', key('batch', call.name), #contribution .. ':' .. contribution)
  call.items, call.batch.bytes = call.items + batch.items, call.batch.bytes + batch.bytes
  if call.expires_at then set_expiry_of(call, args.expires_in and math.max(call.expires_at, now + args.expires_in)) end
  return answer_for_batch(call, 'later')
end

local function begin_batch(call, batch, earlier)
  if earlier then end_batch(earlier) end
  call.items, call.batch = batch.items, {key = batch.key, kind = batch.kind, bytes = batch.bytes}
  redis.call('HSET', base .. 'batches', batch.key, call.name)
  delay(call, 'batch', batch.wait)
  return answer_for_batch(call, 'added')
end


--script scheduler/batch_id
-- Returns the task id of the batch that is open under `key`, or nil.
--include open_batches
local batch_key = args.key

local call = find_batch(batch_key)
return call and call.task_id or false
