-- Note that the start `token` was no death. The next start may have been counted already. Returns nil.
-- The token of an attempt's first start is 'uncounted'. The next start would assume that it was a death, so this begins
-- the count, for `lease_ms`.
--include even_if_full
local count_key, leases = unpack(KEYS)
local token, attempt, lease_ms = unpack(ARGV)

even_if_full(leases)
local count = cjson.decode(redis.call('GET', count_key) or '{}')
if count.attempt == attempt and count.unsurvived then
  count.unsurvived[token] = nil
  redis.call('SET', count_key, cjson.encode(count), 'KEEPTTL')
elseif token == 'uncounted' then
  redis.call('SET', count_key, cjson.encode({attempt = attempt, starts = 1, assumed = 0, last = 0}), 'PX', lease_ms, 'NX')
end
