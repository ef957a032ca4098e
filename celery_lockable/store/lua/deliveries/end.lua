-- The attempt is over, so forget its count. A retry may have begun its own. Returns nil.
--include lease_set
local count_key, set = KEYS[1], {leases = KEYS[2], records = KEYS[3]}
local attempt, task_id = unpack(ARGV)

if cjson.decode(redis.call('GET', count_key) or '{}').attempt == attempt then redis.call('DEL', count_key) end
remove_lease(set, task_id)
close_lease_set(set)
