-- When a running slot lapses, its early-ack call is recorded as failed. Its worker may have been cut off before it
-- heard that it could start the body, and only that worker can tell. So each shard lists the tokens of its last such
-- slots, about 100, in one field of its permanent key.
local function note_given_up(lane, token)
  local tokens = (redis.call('HGET', lane.tickets, 'given up') or '') .. ' ' .. token
  redis.call('HSET', lane.tickets, 'given up', string.sub(tokens, -2500))
end

local function was_given_up(lane, token)
  return string.find(redis.call('HGET', lane.tickets, 'given up') or '', ' ' .. token, 1, true) ~= nil
end
