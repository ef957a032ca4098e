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
