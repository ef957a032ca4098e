-- Run commands on one object. Each is its number of arguments after the key, its name, and those arguments.
-- Returns their replies.
--include object
--include rest
local object, commands = open_object(KEYS, ARGV), rest(ARGV, 4)

local replies, i = {}, 1
while commands[i] do
  local last = i + 1 + commands[i]
  replies[#replies + 1] = redis.call(commands[i + 1], object.key, unpack(commands, i + 2, last))
  i = last + 1
end
return written(object, replies)
