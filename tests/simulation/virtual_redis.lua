-- This goes in front of each script. It gives the script a `redis` whose clock, expiry and wake-ups are simulated.
-- The first three arguments are the time in microseconds, the name of this life of Redis, and the size of a batch.
local real, micros, life, simulated_batch = redis, tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])
local ARGV, now, events, special = {unpack(ARGV, 4)}, math.floor(micros / 1000), {}, {}

-- A key that expires has a real expiry of a day, so that Redis itself notes when it is deleted or overwritten.
local function expire_at(key, at)
  if tonumber(at) <= now then return real.call('DEL', key) end
  real.call('ZADD', 'simulation:expiry', string.format('%d', at), key)
  return real.call('EXPIRE', key, 86400)
end

for _, key in ipairs(real.call('ZRANGEBYSCORE', 'simulation:expiry', 0, string.format('(%d', now))) do
  if real.call('TTL', key) > 0 then real.call('DEL', key) end
  real.call('ZREM', 'simulation:expiry', key)
end

function special.TIME() return {string.format('%d', math.floor(micros / 1000000)), string.format('%d', micros % 1000000)} end
function special.INFO() return 'master_replid:' .. life end
function special.EXPIRE(key, seconds) return expire_at(key, now + seconds * 1000) end
function special.PEXPIRE(key, ms) return expire_at(key, now + ms) end
special.PEXPIREAT = expire_at

function special.PTTL(key)
  local left = real.call('PTTL', key)
  return left < 0 and left or real.call('ZSCORE', 'simulation:expiry', key) - now
end

function special.SET(key, value, option, ms, ...)
  if option ~= 'PX' then return real.call('SET', key, value, unpack({option, ms, ...})) end
  local reply = real.call('SET', key, value, ...)
  if reply then expire_at(key, now + ms) end
  return reply
end

function special.PUBLISH(channel, text)
  if real.call('SISMEMBER', 'simulation:channels', channel) == 0 then return 0 end
  events[#events + 1] = {'news', channel, text}
  return 1
end

function special.RPUSH(key, ...)
  events[#events + 1] = {'news', key, ''}
  return real.call('RPUSH', key, ...)
end

-- Redis's own order for these differs each time that it starts, and a seed must always do the same.
function special.HSCAN(key)
  local fields, page = real.call('HKEYS', key), {}
  table.sort(fields)
  for i, field in ipairs(fields) do page[2 * i - 1], page[2 * i] = field, real.call('HGET', key, field) end
  return {'0', page}
end

function special.SRANDMEMBER(key, count)
  return real.call('SORT', key, 'LIMIT', 0, count, 'ALPHA')
end

-- Each new permit of a semaphore is an event, with how many are taken. So is each change to a set of due calls.
function special.ZADD(key, score, member, ...)
  local added = real.call('ZADD', key, score, member, ...)
  local semaphore, group = string.match(key, '{(semaphore:%w+)}:leases$'), string.match(key, '}:due:(%w+)$')
  if semaphore and added == 1 then
    events[#events + 1] = {'permit', semaphore, real.call('ZCOUNT', key, string.format('(%d', now), '+inf')}
  end
  if group then events[#events + 1] = {'due', member, '["' .. group .. '",' .. score .. ']'} end
  return added
end

function special.ZREM(key, member, ...)
  if string.find(key, '}:due:', 1, true) then events[#events + 1] = {'due', member, ''} end
  return real.call('ZREM', key, member, ...)
end

local watched = {calls = true, groups = true, lanes = true, limits = true, ['set-aside'] = true}
for _, name in ipairs({'HSET', 'HDEL'}) do
  special[name] = function(key, field, ...)
    local kind = string.match(key, '{scheduler}:([%a-]+)$')
    if watched[kind] then events[#events + 1] = {kind, field, name == 'HSET' and ... or ''} end
    return real.call(name, key, field, ...)
  end
end

local function call(name, ...)
  if special[name] then return special[name](...) end
  return real.call(name, ...)
end

local redis = {call = call, pcall = call, error_reply = real.error_reply}
local reply = (function()
--script
end)()
return {cjson.encode(events), reply or false}
