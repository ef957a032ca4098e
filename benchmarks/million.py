"""A million waiting calls beside a thousand, in one lane and behind one limit. The times are Redis's own."""

from functools import partial

from benchmarks.bench import bench
from benchmarks.figures import Row, interleave, sized
from benchmarks.filling import add_copies, step
from celery_lockable import operations
from celery_lockable.scheduler import Report

FEW, TIMED = 1_000, 100
PLACES = {"in a lane": ("lockable", {"concurrency_key": "long"}), "behind a limit": ("stacked", {})}


def fill(site, call, count):
    """Return three real calls, from the front, the middle and the back. All others are copies."""
    real = [[call() for _ in range(10)][-1]]
    for _ in range(2):
        add_copies(site, real[0], count // 2)
        real.append(call())
    return real


def seconds_to_add_and_start(site, call):
    """Each start also ends the call before it."""
    site.redis.config_resetstat()
    for _ in range(TIMED):
        call()
    _, adding = site.scripts()
    site.redis.config_resetstat()
    reports = []
    for _ in range(TIMED):
        (started,) = step(site, 1, reports)
        reports = [Report(started.token, started.ticket, "done")]
    _, starting = site.scripts()
    step(site, 0, reports)
    return adding / TIMED, starting / TIMED


def longest_ms(site):
    return max(entry["duration"] for entry in site.redis.slowlog_get(-1) if entry["command"].startswith(b"EVAL")) / 1000


def rows(rounds):
    many, config = sized(1_000_000), {"lockable_lane_max_length": 2_000_000, "lockable_lease": 3600}
    for place, (name, options) in PLACES.items():
        with bench(**config) as small, bench(**config) as large:
            calls = {site: partial(site.tasks[name].apply_async, (0,), **options) for site in (small, large)}
            fill(small, calls[small], FEW)
            real = fill(large, calls[large], many)
            large.redis.config_set("slowlog-log-slower-than", 20, "slowlog-max-len", 100_000)
            large.redis.slowlog_reset()
            for result, offset in zip(real, (0, many // 2, many), strict=True):
                assert operations.explain(large.app, result.id)
                assert not options or operations.waiting(large.app, "long", offset=offset)
                assert operations.cancel(large.app, result.id)
            times = interleave(
                rounds * 3, {site: partial(seconds_to_add_and_start, site, calls[site]) for site in calls}
            )
            longest = longest_ms(large)
        work = f"{many:,} calls {place}"
        for index, verb in enumerate(("add", "start")):
            ours, theirs = ([each[index] for each in times[site]] for site in (large, small))
            yield Row.ratio(f"{work}: Redis's time to {verb} one", f"{FEW:,} calls", ours, theirs)
        yield Row(f"{work}: Redis's longest script, ms", "", [longest])
