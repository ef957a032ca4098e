"""Whether costs stay flat: two sites, one with 1,000 locks and lanes and one with 100,000, measured in turn."""

import time
from functools import partial

import psutil

from benchmarks.bench import bench
from benchmarks.calls import seconds_per_call
from benchmarks.figures import Row, interleave, sized
from benchmarks.filling import step

SMALL, LARGE = 1_000, 100_000


def fill(site, count):
    for number in range(sized(count)):
        site.tasks["finished"].apply_async((next(site.numbers),), concurrency_key=number, queue="serial")


def seconds_per_step(site):
    began = time.perf_counter()
    for _ in range(50):
        assert not step(site, 1)
    return (time.perf_counter() - began) / 50


def worker_memory(site):
    """Of the main process, once it has run 500 tasks of the backlog."""
    site.forget_runs()
    worker = site.worker("-Q", "serial")
    site.runs(sized(500))
    memory = psutil.Process(worker.pid).memory_info().rss
    worker.kill()
    return memory


def rows(rounds):
    config = {"lockable_serial_queues": "serial", "lockable_lease": 3600}
    with bench(**config) as small, bench(**config) as large:
        fill(small, SMALL), fill(large, LARGE)
        works = {
            "An idle worker's step": (seconds_per_step, rounds),
            "Call with a lock": (partial(seconds_per_call, name="finished"), rounds),
            "Call into a lane": (partial(seconds_per_call, name="lockable", concurrency_key=7), rounds),
            "Worker memory": (worker_memory, 1),
        }
        for work, (measure, times) in works.items():
            results = interleave(times, {"small": partial(measure, small), "large": partial(measure, large)})
            yield Row.ratio(
                f"{work}, at {LARGE:,} locks and lanes", f"at {SMALL:,}", results["large"], results["small"]
            )
