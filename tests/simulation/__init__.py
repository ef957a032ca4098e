"""The real scheduler, in a real Redis, on a virtual clock. A seed picks the calls, the faults and the order of it all.

python -m tests.simulation --seeds 10000 --jobs 4     run many seeds
python -m tests.simulation --first 17 --trace         show all that happens in one

plan.py             what a seed asks for: calls, limits, fleets and faults
world.py            runs one plan
checks.py           the promises
processes.py        the clock, and processes that reach Redis over a bad network
virtual_redis.py    the real scripts, with virtual_redis.lua in front of each
broker.py           a broker that delays, repeats and drops messages
worker.py           the real Taker, Starter, SchedulerJobs and limits, in a make-believe Celery
clients.py          callers, operators and threads
"""
