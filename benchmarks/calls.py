"""The time of one ``apply_async``, accepted and rejected."""

import time
from functools import partial

from benchmarks.bench import bench
from benchmarks.figures import Row, interleave

CALLS = 300
MODES = ("period", "started", "finished")
PEERS = ("celery-once", "celery-singleton")


def seconds_per_call(site, name, *, duplicates=False, **options):
    task = site.tasks[name]
    numbers = [next(site.numbers) for _ in range(CALLS)]
    if duplicates:
        numbers = numbers[:1] * CALLS
        task.apply_async(numbers[:1])
    began = time.perf_counter()
    for number in numbers:
        task.apply_async((number,), **options)
    return (time.perf_counter() - began) / CALLS


def rows(rounds):
    with bench() as site:
        variants = {name: partial(seconds_per_call, site, name) for name in ("plain", *MODES, *PEERS)}
        variants |= {f"{name}!": partial(variants[name], duplicates=True) for name in ("finished", *PEERS)}
        interleave(1, variants)
        times = interleave(rounds * 5, variants)
    faster = min(PEERS, key=lambda peer: sum(times[peer]))
    yield Row("A plain call, µs", "", [seconds * 1e6 for seconds in times["plain"]])
    for mode in MODES:
        yield Row.ratio(f"Accepted call, {mode}: time", "plain Celery", times[mode], times["plain"], at_most=1.3)
        yield Row.ratio(f"Accepted call, {mode}: time", faster, times[mode], times[faster], at_most=1)
    for peer in PEERS:
        yield Row.ratio(f"{peer}'s accepted call: time", "plain Celery", times[peer], times["plain"])
    yield Row.ratio("Rejected call: time", "a plain call", times["finished!"], times["plain"], at_most=0.4)
    for peer in PEERS:
        yield Row.ratio("Rejected call: time", peer, times["finished!"], times[f"{peer}!"])
