-- Combine sets, and return the members or store them in KEYS[1].
-- KEYS: the destination (unused when reading), then each operand that is in this Redis
-- ARGV: ..., 'SUNION', 'SINTER', 'SDIFF' or 'SXOR', 'read' or 'store', then for each operand 'key', or its size
-- and members
-- Result: the members, or when storing their number
--include object
local operation, storing = ARGV[4], ARGV[5] == 'store'

if operation ~= 'SXOR' and #ARGV - 5 == #KEYS - 1 then
  if storing then return written(redis.call(operation .. 'STORE', unpack(KEYS))) end
  return redis.call(operation, unpack(KEYS, 2))
end

local counts, in_first, operands = {}, {}, 0
local function count(members, from, to)
  operands = operands + 1
  for n = from, to do
    counts[members[n]] = (counts[members[n]] or 0) + 1
    if operands == 1 then in_first[members[n]] = true end
  end
end

local i, next_key = 6, 2
while ARGV[i] do
  if ARGV[i] == 'key' then
    local members = redis.call('SMEMBERS', KEYS[next_key])
    count(members, 1, #members)
    i, next_key = i + 1, next_key + 1
  else
    count(ARGV, i + 1, i + ARGV[i])
    i = i + ARGV[i] + 1
  end
end

local result = {}
for member, times in pairs(counts) do
  local belongs = {SUNION = true, SINTER = times == operands, SDIFF = times == 1 and in_first[member], SXOR = times == 1}
  if belongs[operation] then result[#result + 1] = member end
end
if not storing then return result end
redis.call('DEL', key)
add_all('SADD', result)
return written(#result)
