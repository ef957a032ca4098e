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
