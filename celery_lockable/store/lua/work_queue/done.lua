-- Forget the id that a consumer has handled. Returns nil.
local _, leases, backups, backup = unpack(KEYS)
local consumer = ARGV[1]

redis.call('ZREM', leases, consumer)
redis.call('ZREM', backups, consumer)
redis.call('DEL', backup)
