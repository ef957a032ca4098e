-- One write to a shared object. These scripts are not safe to run twice, so they are sent only once.

-- The first key is the object's. The first three arguments are 'PEXPIRE', 'PEXPIREAT' or '' to keep the expiry;
-- the ms for that command; and the most items that a list keeps, or ''.
local function open_object(keys, arguments)
  local object = {key = keys[1], expire = arguments[1], ms = arguments[2], max_length = arguments[3]}
  object.ms_left = object.expire == '' and redis.call('PTTL', object.key) or -1
  return object
end

-- Call this after the write, and return its `result`. It restores an expiry that was lost as the key was emptied.
local function written(object, result)
  if object.max_length ~= '' then redis.call('LTRIM', object.key, '-' .. object.max_length, -1) end
  if object.expire ~= '' then
    redis.call(object.expire, object.key, object.ms)
  elseif object.ms_left >= 0 and redis.call('PTTL', object.key) == -1 then
    redis.call('PEXPIRE', object.key, string.format('%d', object.ms_left))
  end
  return result
end

-- Lua unpacks only some thousands of values at once.
local function add_all(command, key, items)
  for i = 1, #items, 1000 do redis.call(command, key, unpack(items, i, math.min(i + 999, #items))) end
end
