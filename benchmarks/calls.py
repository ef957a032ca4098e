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


def redis_seconds_per_call(site, name):
    """Redis's own timing of the commands. Ours run inside a script, whose time includes theirs."""
    seconds_per_call(site, name)
    site.redis.config_resetstat()
    seconds_per_call(site, name)
    used = {command.removeprefix("cmdstat_"): it for command, it in site.redis.info("commandstats").items()}
    counted = ["evalsha"] if "evalsha" in used else used.keys() - {"config|resetstat"}
    assert "evalsha" not in used or (used["evalsha"]["calls"] == CALLS and "eval" not in used)
    return sum(used[command]["usec"] for command in counted) / CALLS / 1e6


def beside_the_peers(label, rounds, **config):
    with bench(**config) as site:
        times = interleave(rounds * 3, {name: partial(seconds_per_call, site, name) for name in ("finished", *PEERS)})
    faster = min(PEERS, key=lambda peer: sum(times[peer]))
    yield Row.ratio(f"Accepted call, {label}: time", faster, times["finished"], times[faster])


with_results = partial(beside_the_peers, "results stored", results=True)
with_two_servers = partial(beside_the_peers, "locks in another Redis", own_lock_redis=True)


def rows(rounds):
    with bench() as site:
        variants = {name: partial(seconds_per_call, site, name) for name in ("plain", *MODES, *PEERS)}
        variants |= {f"{name}!": partial(variants[name], duplicates=True) for name in ("finished", *PEERS)}
        interleave(1, variants)
        times = interleave(rounds * 5, variants)
        in_redis = interleave(
            rounds, {name: partial(redis_seconds_per_call, site, name) for name in ("finished", *PEERS)}
        )
    faster = min(PEERS, key=lambda peer: sum(times[peer]))
    yield Row("A plain call, µs", "", [seconds * 1e6 for seconds in times["plain"]])
    yield Row.ratio("Accepted call: time", "plain Celery", times["finished"], times["plain"])
    for mode in MODES:
        yield Row.ratio(f"Accepted call, {mode}: time", faster, times[mode], times[faster])
    yield Row("Accepted call: Redis's own µs", "", [seconds * 1e6 for seconds in in_redis["finished"]])
    lighter = min(PEERS, key=lambda peer: sum(in_redis[peer]))
    yield Row.ratio("Accepted call: Redis's own time", lighter, in_redis["finished"], in_redis[lighter])
    yield Row.ratio("Rejected call: time", "a plain call", times["finished!"], times["plain"])
    for peer in PEERS:
        yield Row.ratio("Rejected call: time", peer, times["finished!"], times[f"{peer}!"])
