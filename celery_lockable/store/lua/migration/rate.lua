-- On a Cluster, give a rate's new key the debt that its old key has `paid` up to, in microseconds. Returns nil.
--include rate
local state, threads, deadlines = unpack(KEYS)
local paid = tonumber(ARGV[1])

even_if_full(threads)
local _, micros = read_clock()
local rate = open_rate(state, threads, deadlines, micros)
rate.paid = math.max(rate.paid, paid)
save_rate(rate)
