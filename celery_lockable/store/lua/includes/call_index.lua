-- The key `index` leads from a task id to its lock, and lasts as long as the call's claim.
-- On a Cluster it is in another hash slot. The script is then given `leases` in its place, and leaves it to the caller.
local function index_call(lock, index, entry, ms)
  if index ~= lock.leases then redis.call('SET', index, entry, 'PX', ms) end
end

-- A retry has the same id, and may have taken the key over.
local function is_indexed(lock, index, entry)
  return index ~= lock.leases and redis.call('GET', index) == entry
end
