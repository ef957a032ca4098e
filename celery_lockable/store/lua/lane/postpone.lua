-- A slot's message is probably still in the broker, behind a backlog: look again in a lease.
-- ARGV: ..., ticket
--include lane
even_if_full(due)
redis.call('ZADD', sent, 'XX', digits(now + lease), member(ARGV[3]))
