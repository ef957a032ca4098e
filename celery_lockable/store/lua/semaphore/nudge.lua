-- End the BLPOP of one process's listener, so that it sends another with more lists: see listener.py. Returns nil.
local nudges, seconds = KEYS[1], ARGV[1]

redis.call('RPUSH', nudges, 0)
redis.call('EXPIRE', nudges, seconds)
