"""How long a task stays locked after ``kill -9`` of the worker that runs it."""

import time

from benchmarks.bench import bench
from benchmarks.figures import Row
from tests.support.waiting import wait_for

LEASE = 3
PEER_KEYS = {"celery-once": "qo_*", "celery-singleton": "SINGLETONLOCK_*"}


def rows(rounds):
    leases, stuck = [], {peer: [] for peer in PEER_KEYS}
    with bench(lockable_lease=LEASE) as site:
        for turn in range(rounds):
            site.redis.flushall()
            worker = site.worker(concurrency=3)
            for name in ("finished", *PEER_KEYS):
                site.tasks[name].delay(0, "never")
            inspect = site.app.control.inspect(limit=1)
            wait_for(lambda inspect=inspect, worker=worker: len(inspect.active()[worker.name]) == 3)
            time.sleep(LEASE / 3 * turn / rounds)  # so that the kill falls at each point between two renewals
            worker.kill()
            killed = time.monotonic()
            wait_for(lambda site=site: not site.tasks["finished"].delay(0, "never").duplicate)
            leases.append((time.monotonic() - killed) / LEASE)
            for peer, pattern in PEER_KEYS.items():
                (key,) = site.redis.keys(pattern)
                stuck[peer].append(ttl if (ttl := site.redis.ttl(key)) > 0 else float("inf"))
    yield Row("Locked after `kill -9`, in leases", "", leases)
    for peer, seconds in stuck.items():
        yield Row(f"{peer}: seconds still to wait by then", "", seconds)
