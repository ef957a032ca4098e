-- The broker has let go of a message that a worker accepted, so one lease is long enough to remember it.
-- KEYS: accepted   ARGV: the delivery's name, ms
if redis.call('GET', KEYS[1]) == ARGV[1] then
  redis.call('DEL', KEYS[1])  -- first, so that a full Redis lets the script go on
  redis.call('SET', KEYS[1], 'done', 'PX', ARGV[2])
end
