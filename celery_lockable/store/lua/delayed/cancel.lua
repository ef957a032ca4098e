-- Cancel a call that a worker keeps until its ETA. Returns 1 if this request has cancelled it, else 0.
local note, cancelled = unpack(KEYS)
local call, request, ms = unpack(ARGV)

if cjson.decode(redis.call('GET', note) or '[]')[1] == call then
  redis.call('DEL', note)
  redis.call('SET', cancelled, request, 'PX', ms)
end
return redis.call('GET', cancelled) == request and 1 or 0
