-- Shared: one write to the object in KEYS[1]. These scripts are not safe to run twice, and are sent only once.
-- ARGV: 'PEXPIRE', 'PEXPIREAT' or '' to keep the expiry; its ms; the most items of a list, or ''; ...
local key = KEYS[1]
local kept = ARGV[1] == '' and redis.call('PTTL', key) or -1

-- Call last. A key that was emptied or replaced on the way has lost its expiry.
local function written(result)
  if ARGV[3] ~= '' then redis.call('LTRIM', key, '-' .. ARGV[3], -1) end
  if ARGV[1] ~= '' then
    redis.call(ARGV[1], key, ARGV[2])
  elseif kept >= 0 and redis.call('PTTL', key) == -1 then
    redis.call('PEXPIRE', key, string.format('%d', kept))
  end
  return result
end

-- Lua unpacks only some thousands of values at once.
local function add_all(command, items)
  for i = 1, #items, 1000 do redis.call(command, key, unpack(items, i, math.min(i + 999, #items))) end
end
