"""The real scheduler, in a real Redis, on a virtual clock. A seed picks the calls, the faults and the order of it all.

python -m tests.simulation --seeds 10000 --jobs 4     run many seeds
python -m tests.simulation --first 17 --trace         show all that happens in one
python -m tests.simulation --seeds 200 --with batches --with kill     run only seeds that have these

plan.py             what a seed asks for: calls, limits, fleets and faults
world.py            runs one plan
stand_ins.py        picks a seed's world, and gives the package that world's clock, store and results
checks.py           the promises, with those of rates, demand, failures and batches in a *_checks.py each
processes.py        the clock, and processes that reach Redis over a bad network
blocking.py         lets a process run the real operations, and other code that blocks
virtual_redis.py    the real scripts, with virtual_redis.lua in front of each
redis_socket.py     a Redis, and a quick client for it
broker.py           a broker that delays, repeats and drops messages
backend.py          a result backend
worker.py           the real Taker, Starter, SchedulerChores and limits, in a make-believe Celery
clients.py          callers, operators and threads
task_locks/         the world of every fifth seed, for lock_until="succeeded"
"""
