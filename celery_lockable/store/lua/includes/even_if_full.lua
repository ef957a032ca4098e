-- Let the script write to a Redis that has reached maxmemory, so that accepted work can finish and free memory.
-- Redis lets a script go on once it has made a write that needs no memory, such as this removal of nothing.
local function even_if_full(sorted_set)
  redis.call('ZREM', sorted_set, '')
end
