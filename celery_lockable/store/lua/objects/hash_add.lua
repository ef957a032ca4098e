-- Add to a hash's value. Redis adds whole numbers; the client adds the rest, and its sum is stored if the value
-- is still the one that it saw.
-- ARGV: ..., field, a whole step or '', then optionally the value seen ('' if none) and the sum
-- Result: {1 if it was added, the value now or ''}
--include object
local field = ARGV[4]
if ARGV[5] ~= '' and type(redis.pcall('HINCRBY', key, field, ARGV[5])) == 'number' then
  return written({1, redis.call('HGET', key, field)})
end
local value = redis.call('HGET', key, field) or ''
if value ~= ARGV[6] then return {0, value} end
redis.call('HSET', key, field, ARGV[7])
return written({1, ARGV[7]})
