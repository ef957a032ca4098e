--library clock
-- Return Redis's clock twice: in whole milliseconds, and in microseconds.
local function read_clock()
  local time = redis.call('TIME')
  local micros = time[1] * 1000000 + time[2]
  return math.floor(micros / 1000), micros
end

-- Return a number as text, rounded down. Lua's tostring and cjson keep only 14 digits, and a fence has 16.
-- Lua 5.4 refuses to format a fraction with %d, and does not round it as 5.1 does.
local function digits(number)
  return string.format('%d', math.floor(number))
end

-- Return the next fence, and note it in `hash`. The clock keeps fences growing after the hash is gone.
local function next_fence(hash, micros)
  local last = tonumber(redis.call('HGET', hash, 'fence')) or 0
  local fence = digits(math.max(last + 1, micros))
  redis.call('HSET', hash, 'fence', fence)
  return fence
end

-- Return whether a member of a sorted set of deadlines is there, and has not lapsed.
local function is_live(deadlines, member, now)
  return (tonumber(redis.call('ZSCORE', deadlines, member)) or 0) > now
end


--library even_if_full
-- Let the script write to a Redis that has reached maxmemory, so that accepted work can finish and free memory.
-- Redis lets a script go on once it has made a write that needs no memory, such as this removal of nothing.
local function even_if_full(sorted_set)
  redis.call('ZREM', sorted_set, '')
end


--library override
-- An operator's value for a rate or a semaphore, which wins over the code's. It is JSON under a key of its own:
--   value, burst        a rate's interval and perhaps its burst, or a semaphore's permits. A value of 0 stops all starts.
--   code, code_burst    the newest value that the code has asked for, if any
--   at                  when it was set, in ms
local function read_override(key)
  local text = redis.call('GET', key)
  return text and cjson.decode(text) or nil
end

local function note_codes_value(key, override, value, burst)
  if not override or (override.code == value and override.code_burst == burst) then return end
  override.code, override.code_burst = value, burst
  redis.call('SET', key, cjson.encode(override))
end


--script probe
-- Make a write that leaves nothing behind, to learn whether Redis takes writes, or whether a replica gets them.
-- Returns nil.
--include even_if_full
local unused = KEYS[1]

even_if_full(unused)
redis.call('ZADD', unused, 0, '')
redis.call('DEL', unused)
