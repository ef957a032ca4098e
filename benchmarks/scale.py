"""Whether costs stay flat: two sites, one with 1,000 locks and lanes and one with 100,000, measured in turn."""

import time
from functools import partial

import psutil
from celery_lockable.store.lanes import find_overdue

from benchmarks.bench import bench
from benchmarks.calls import seconds_per_call
from benchmarks.figures import Row, interleave
from celery_lockable import runtime

SMALL, LARGE = 1_000, 100_000
PARKED = 10_000


def fill(site, count):
    for number in range(count):
        site.tasks["finished"].apply_async((next(site.numbers),), concurrency_key=number, queue="serial")


def seconds_per_check(site):
    store, began = runtime.store_for(site.app), time.perf_counter()
    for _ in range(50):
        assert not find_overdue(store).slots
    return (time.perf_counter() - began) / 50


def worker_memory(site):
    """Of the main process, once it has run 500 tasks of the backlog."""
    site.forget_runs()
    worker = site.worker("-Q", "serial")
    site.runs(500)
    memory = psutil.Process(worker.pid).memory_info().rss
    worker.kill()
    return memory


def parked_overhead():
    """Redis's bytes for a parked call, less the length of the message that plain Celery would queue."""
    with bench() as site:
        site.tasks["plain"].delay(PARKED)
        message, before = len(site.redis.lindex("celery", 0)), site.redis.info("memory")["used_memory"]
        for number in range(PARKED):
            site.tasks["lockable"].apply_async((number,), concurrency_key="tenant:1234")
        return (site.redis.info("memory")["used_memory"] - before) / PARKED - message


def rows(rounds):
    config = {"lockable_serial_queues": "serial", "lockable_lease": 3600}
    with bench(**config) as small, bench(**config) as large:
        fill(small, SMALL), fill(large, LARGE)
        works = {
            "Recovery check": (seconds_per_check, rounds),
            "Call with a lock": (partial(seconds_per_call, name="finished"), rounds),
            "Call into a lane": (partial(seconds_per_call, name="lockable", concurrency_key=7), rounds),
            "Worker memory": (worker_memory, 1),
        }
        for work, (measure, times) in works.items():
            results = interleave(times, {"small": partial(measure, small), "large": partial(measure, large)})
            yield Row.ratio(
                f"{work}, at {LARGE:,} locks and lanes", f"at {SMALL:,}", results["large"], results["small"]
            )
    yield Row("A parked call: bytes beyond its message", "", [parked_overhead()], at_most=300)
