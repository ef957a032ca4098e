"""What waiting for Redis's replica costs. Both sides of each ratio have a replica, and only one waits for it."""

import time
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

from benchmarks.bench import bench
from benchmarks.calls import CALLS, seconds_per_call
from benchmarks.figures import Row, interleave
from benchmarks.throughput import drain, lanes
from celery_lockable import Lock
from tests.support.processes import RedisServer
from tests.support.topologies import running
from tests.support.waiting import wait_for

#: Seconds each way between the primary and its replica.
DISTANCES = {"on loopback": 0, "1 ms away": 0.001}


def with_replica(stack, distance, waits):
    site = stack.enter_context(bench(lockable_wait_for_replica=waits))
    replica = stack.enter_context(running(RedisServer(site.directory / "replica")))
    site.redis.config_set("repl-diskless-sync-delay", 0)
    url = site.relay(distance).url if distance else site.config["lockable_redis"]
    replica.redis.replicaof("127.0.0.1", urlsplit(url).port)
    wait_for(lambda: site.redis.info().get("slave0", {}).get("state") == "online")
    return site


def seconds_per_lock(site):
    site.app.set_current()
    lock, began = Lock("bench"), time.perf_counter()
    for _ in range(CALLS):
        with lock:
            pass
    return (time.perf_counter() - began) / CALLS


def rate(site, count):
    return drain(site, "lockable", lanes(count), 1000)[0]


def rows(rounds):
    for place, distance in DISTANCES.items():
        with ExitStack() as stack:
            sites = {waits: with_replica(stack, distance, waits) for waits in (True, False)}

            def compare(work, measure, rounds, place=place, sites=sites):
                found = interleave(rounds, {waits: partial(measure, site) for waits, site in sites.items()})
                return Row.ratio(f"Replica {place}. {work}", "not waiting", found[True], found[False])

            yield compare("An accepted call: time", partial(seconds_per_call, name="finished"), rounds * 3)
            yield compare("`Lock` alone: time", seconds_per_lock, rounds * 3)
            for site in sites.values():
                site.worker(concurrency=4)
                site.wait_until_read()
                site.wait_until_done()
            yield compare("One lane: rate", partial(rate, count=1), rounds)
            yield compare("200 lanes: rate", partial(rate, count=200), rounds)
