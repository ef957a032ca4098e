-- Renew one lease. A lapsed one that is still listed is safe to renew: whoever grants it to another removes it first.
-- Without `records`, the keys' expiry is left alone. `index` is as in includes/call_index.
-- `is_sending` is 1 for a caller that is still publishing. Once task_lock/sent has lengthened its claim, a late
-- renewal must not shorten it again.
-- Returns 1 if the lease is still held, else 0.
-- This script must never delete a key, as it also runs while a Cluster moves its slot: see cluster.py.
--include lease_set
local leases, records, index = unpack(KEYS)
local token, lease_ms, is_sending = unpack(ARGV)

local set = open_lease_set(leases, records)
even_if_full(leases)
if not redis.call('ZSCORE', leases, token) then return 0 end
if is_sending == '1' and cjson.decode(redis.call('HGET', records, token) or '{}').state ~= 'sending' then
  return 0
end
redis.call('ZADD', leases, digits(set.now + lease_ms), token)
if records then set_expiry(set) end
if index and index ~= leases and redis.call('PTTL', index) < tonumber(lease_ms) then
  redis.call('PEXPIRE', index, lease_ms)
end
return 1
