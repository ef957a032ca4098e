"""Debounce and joining: what a call costs, how promptly its run starts, and what a burst leaves behind."""

import time
from functools import partial

from benchmarks.bench import bench
from benchmarks.calls import seconds_per_call
from benchmarks.figures import Row, interleave, sized
from celery_lockable import runtime

BURST = {"debounce_period": 600, "debounce_key": "doc"}


def debounced(rounds):
    with bench() as site:
        variants = {
            "plain": partial(seconds_per_call, site, "plain"),
            "debounced": partial(seconds_per_call, site, "lockable", **BURST),
        }
        interleave(1, variants)
        times = interleave(rounds * 5, variants)
    work = "A debounced call that replaces another: time"
    yield Row.ratio(work, "a plain call", times["debounced"], times["plain"])

    with bench() as site:
        site.worker(), site.worker()
        late = [seconds_late(site) * 1000 for _ in range(rounds * 10)]
        yield Row("A debounced run starts after it is due, ms", "", late)


def seconds_late(site, period=0.2):
    site.forget_runs()
    for number in range(3):
        time.sleep(period / 4)
        sent_at = time.monotonic()
        site.tasks["lockable"].apply_async((number,), debounce_period=period, debounce_key="doc")
    return site.runs(1)[0][1] - sent_at - period


def long_burst(rounds):
    count = sized(100_000)
    with bench() as site:
        site.worker()
        site.redis.config_resetstat()
        for number in range(count):
            site.tasks["lockable"].apply_async((number,), debounce_period=2, debounce_key="doc")
        stored = site.redis.hlen(f"{runtime.store_for(site.app).keys.scheduler}messages")
        assert [number for number, _ in site.runs(1)] == [count - 1]
        yield Row(f"A burst of {count:,}: stored calls", "", [stored])
        messages = site.redis.info("commandstats").get("cmdstat_lpush", {"calls": 0})["calls"]
        yield Row(f"A burst of {count:,}: messages", "", [messages])


def joined(rounds):
    """Each clock runs from opening the gate until the last result is stored."""
    count = sized(1000)

    def seconds_to_end(send):
        hold, name = f"go-{next(site.numbers)}", f"round {next(site.numbers)}:"
        send(hold, [f"{name}{n}" for n in range(count)])
        time.sleep(1)
        keys = [f"celery-task-meta-{name}{n}" for n in range(count)]
        began = time.monotonic()
        (site.directory / hold).touch()
        while site.redis.exists(*keys) < count:
            time.sleep(0.05)
        return time.monotonic() - began

    def plain(hold, ids):
        for task_id in ids:
            site.tasks["plain"].apply_async((0, hold), task_id=task_id)

    def joining(hold, ids):
        for task_id in (None, *ids):
            site.tasks["finished"].apply_async((0, hold), task_id=task_id, on_locked="join")

    with bench(results=True) as site:
        site.worker(), site.worker()
        times = interleave(rounds, {it.__name__: partial(seconds_to_end, it) for it in (plain, joining)})
    yield Row(f"{count:,} plain no-op tasks, s", "", times["plain"])
    extra = [ours - theirs for ours, theirs in zip(times["joining"], times["plain"], strict=True)]
    yield Row(f"{count:,} joined calls: s after their holder, beyond that", "", extra)
