-- A slot's message is probably still in the broker, behind a backlog: look again in a lease. Returns nil.
--include lane
local lane, ticket = open_lane(KEYS, ARGV), ARGV[3]

even_if_full(lane.due)
redis.call('ZADD', lane.sent, 'XX', digits(lane.now + lane.lease), member(lane, ticket))
