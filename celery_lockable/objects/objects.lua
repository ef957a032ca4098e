--library object
-- Helpers for writing to a shared object. Scripts that use them are not safe to run twice, so are sent only once.

-- Read the inputs that these scripts share. The first key is the object's. The first three arguments are 'PEXPIRE',
-- 'PEXPIREAT' or '' to keep the expiry; the ms for that command; and the most items that a list keeps, or ''.
local function open_object(keys, arguments)
  local object = {key = keys[1], expire = arguments[1], ms = arguments[2], max_length = arguments[3]}
  object.ms_left = object.expire == '' and redis.call('PTTL', object.key) or -1
  return object
end

-- Finish a write: trim the list, and set the expiry, or restore one lost as the key was emptied. Returns `result`.
local function written(object, result)
  if object.max_length ~= '' then redis.call('LTRIM', object.key, '-' .. object.max_length, -1) end
  if object.expire ~= '' then
    redis.call(object.expire, object.key, object.ms)
  elseif object.ms_left >= 0 and redis.call('PTTL', object.key) == -1 then
    redis.call('PEXPIRE', object.key, string.format('%d', object.ms_left))
  end
  return result
end

-- Run `command` on all the items, in batches, as Lua unpacks only some thousands of values at once.
local function add_all(command, key, items)
  for i = 1, #items, 1000 do redis.call(command, key, unpack(items, i, math.min(i + 999, #items))) end
end


--library rest
-- Return the items of a list from the position `first` on. Lua's unpack takes only some thousands.
local function rest(list, first)
  local items = {}
  for n = first, #list do items[n - first + 1] = list[n] end
  return items
end


--script objects/object_write
-- Run commands on one object. Each is its number of arguments after the key, its name, and those arguments.
-- Returns their replies.
--include object
--include rest
local object, commands = open_object(KEYS, ARGV), rest(ARGV, 4)

local replies, i = {}, 1
while commands[i] do
  local last = i + 1 + commands[i]
  replies[#replies + 1] = redis.call(commands[i + 1], object.key, unpack(commands, i + 2, last))
  i = last + 1
end
return written(object, replies)


--script objects/counter_add
-- Add `step` to a counter. A missing one begins at `start`, or is left alone if that is ''. One above `highest` is left
-- alone too, unless that is ''. Returns the new value as text, as Lua's numbers are floats; or nil if it added nothing.
--include object
local counter = open_object(KEYS, ARGV)
local step, start, highest = unpack(ARGV, 4)

local stored = redis.call('GET', counter.key)
local value = stored or start
if value == '' or (highest ~= '' and tonumber(value) > tonumber(highest)) then return false end
if not stored then redis.call('SET', counter.key, value) end
redis.call('INCRBY', counter.key, step)
return written(counter, redis.call('GET', counter.key))


--script objects/hash_add
-- Add to a hash's value. Redis adds a `whole_step`, unless that is ''. The client adds other numbers itself, and its
-- `sum` is stored if the value is still the one that it has `seen`. Returns {1 if it was added, the value now or ''}.
--include object
local hash = open_object(KEYS, ARGV)
local field, whole_step, seen, sum = unpack(ARGV, 4)

if whole_step ~= '' and type(redis.pcall('HINCRBY', hash.key, field, whole_step)) == 'number' then
  return written(hash, {1, redis.call('HGET', hash.key, field)})
end
local value = redis.call('HGET', hash.key, field) or ''
if value ~= seen then return {0, value} end
redis.call('HSET', hash.key, field, sum)
return written(hash, {1, sum})


--script objects/list_item
-- 'set' one item of a list, or 'remove' it, for which `item` is a unique marker. Returns the old item, or nil.
--include object
local list = open_object(KEYS, ARGV)
local index, action, item = unpack(ARGV, 4)

local old = redis.call('LINDEX', list.key, index)
if not old then return false end
redis.call('LSET', list.key, index, item)
if action == 'remove' then redis.call('LREM', list.key, tonumber(index) < 0 and -1 or 1, item) end
return written(list, old)


--script objects/list_reverse
-- Reverse a list. Returns nil.
--include object
local list = open_object(KEYS, ARGV)

local items = redis.call('LRANGE', list.key, 0, -1)
redis.call('DEL', list.key)
add_all('LPUSH', list.key, items)
return written(list, false)


--script objects/list_splice
-- 'set' or 'remove' a slice of a list, as Python does, by rewriting the list from the slice on. An open end is ''.
-- Returns nil, or the size of an extended slice that the new items do not fit.
--include object
--include rest
local list = open_object(KEYS, ARGV)
local from, to, step, action, items = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6]), ARGV[7], rest(ARGV, 8)

local length = redis.call('LLEN', list.key)
local lowest, highest = 0, length
if step < 0 then lowest, highest = -1, length - 1 end

local function position(index, default)
  if not index then return default end
  return math.max(lowest, math.min(index < 0 and index + length or index, highest))
end

local start = position(from, step > 0 and lowest or highest)
local stop = position(to, step > 0 and highest or lowest)
local size = math.max(math.ceil((stop - start) / step), 0)
if action == 'set' and step ~= 1 and size ~= #items then return size end
if size == 0 and #items == 0 then return written(list, false) end

local first = step > 0 and start or start + (size - 1) * step
local tail, new = redis.call('LRANGE', list.key, first, -1), step == 1 and items or {}
for n = 1, size do tail[start + (n - 1) * step - first + 1] = step ~= 1 and items[n] or false end
for n = 1, #tail do
  if tail[n] then new[#new + 1] = tail[n] end
end
if first == 0 then redis.call('DEL', list.key) else redis.call('LTRIM', list.key, 0, first - 1) end
add_all('RPUSH', list.key, new)
return written(list, false)


--script objects/set_combine
-- Combine sets with 'SUNION', 'SINTER', 'SDIFF' or 'SXOR'. Each operand is 'key', for the next of `operand_keys`, or
-- else its size and its members. Returns the members; or, if it is `storing` them in `target`, their number.
--include object
--include rest
local target, operand_keys = open_object(KEYS, ARGV), rest(KEYS, 2)
local operation, storing, operands = ARGV[4], ARGV[5] == 'store', rest(ARGV, 6)

if operation ~= 'SXOR' and #operands == #operand_keys then
  if storing then return written(target, redis.call(operation .. 'STORE', target.key, unpack(operand_keys))) end
  return redis.call(operation, unpack(operand_keys))
end

local counts, in_first, sets = {}, {}, 0
local function count(members, from, to)
  sets = sets + 1
  for n = from, to do
    counts[members[n]] = (counts[members[n]] or 0) + 1
    if sets == 1 then in_first[members[n]] = true end
  end
end

local i, next_key = 1, 1
while operands[i] do
  if operands[i] == 'key' then
    local members = redis.call('SMEMBERS', operand_keys[next_key])
    count(members, 1, #members)
    i, next_key = i + 1, next_key + 1
  else
    count(operands, i + 1, i + operands[i])
    i = i + operands[i] + 1
  end
end

local result = {}
for member, times in pairs(counts) do
  local belongs = {SUNION = true, SINTER = times == sets, SDIFF = times == 1 and in_first[member], SXOR = times == 1}
  if belongs[operation] then result[#result + 1] = member end
end
if not storing then return result end
redis.call('DEL', target.key)
add_all('SADD', target.key, result)
return written(target, #result)
