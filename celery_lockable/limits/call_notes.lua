--script call/note
-- Note which lock a call has, for `ms`. Returns nil.
local note = KEYS[1]
local text, ms = unpack(ARGV)

redis.call('DEL', note)  -- which makes a full Redis let the script go on
redis.call('SET', note, text, 'PX', ms)


--script call/read
-- Returns what is noted of a call under this key, or nil.
local note = KEYS[1]

return redis.call('GET', note)


--script call/exist
-- Returns for each of these keys 1 if something is noted under it, else 0.
local notes = KEYS

local found = {}
for index, note in ipairs(notes) do found[index] = redis.call('EXISTS', note) end
return found


--script call/expire
-- Make a key go after `ms`, or at once for 0. Returns nil.
local note, ms = KEYS[1], ARGV[1]

redis.call('PEXPIRE', note, ms)


--script call/forget
-- Remove a call's note, unless a retry has written its own. Returns nil.
local note, text = KEYS[1], ARGV[1]

if redis.call('GET', note) == text then redis.call('DEL', note) end


--script delayed/note
-- Note that a worker keeps a call until its ETA, unless the call is cancelled. Returns 1 if it is, else 0.
local note, cancelled = unpack(KEYS)
local text, ms = unpack(ARGV)

if redis.call('EXISTS', cancelled) == 1 then return 1 end
redis.call('DEL', note)  -- which makes a full Redis let the script go on
redis.call('SET', note, text, 'PX', ms)
return 0


--script delayed/take
-- Remove a call's note, so that it can no longer be cancelled through it. If it has been, and `ms` is not 0, remember
-- that for only so long. Returns 1 if the call is cancelled, else 0.
local note, cancelled = unpack(KEYS)
local call, ms = unpack(ARGV)

if cjson.decode(redis.call('GET', note) or '[]')[1] == call then redis.call('DEL', note) end
return ms == '0' and redis.call('EXISTS', cancelled) or redis.call('PEXPIRE', cancelled, ms)


--script delayed/cancel
-- Cancel a call that a worker keeps until its ETA. Returns 1 if this request has cancelled it, else 0.
local note, cancelled = unpack(KEYS)
local call, request, ms = unpack(ARGV)

if cjson.decode(redis.call('GET', note) or '[]')[1] == call then
  redis.call('DEL', note)
  redis.call('SET', cancelled, request, 'PX', ms)
end
return redis.call('GET', cancelled) == request and 1 or 0
