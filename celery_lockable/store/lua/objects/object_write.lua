-- Run commands on one object.
-- ARGV: ..., then for each command its number of arguments after the key, its name and those   Result: the replies
--include object
local replies, i = {}, 4
while ARGV[i] do
  local last = i + 1 + ARGV[i]
  replies[#replies + 1] = redis.call(ARGV[i + 1], key, unpack(ARGV, i + 2, last))
  i = last + 1
end
return written(replies)
