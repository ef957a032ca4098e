"""Steering a backlog: how soon a changed limit holds, how well a quota of tokens is used, and what looking costs."""

import time
from functools import partial
from random import Random

from benchmarks.bench import bench
from benchmarks.figures import Row, interleave, sized
from benchmarks.filling import add_copies
from benchmarks.million import FEW, fill
from benchmarks.run_limits import ALLOWANCE, site_with_workers
from celery_lockable import operations
from tests.support.provider import Quota, provider, worst_window

LONG_LINES = {"lockable_lane_max_length": 2_000_000}
#: For each kind of limit: a call's run limits and options, and a value that lets next to nothing start.
LIMITS = {
    "rate": (["rate x 40/s"], {}, "1/h"),
    "semaphore": (["semaphore x 2"], {}, 0),
    "lane": ([], {"concurrency_key": "x", "concurrency_limit": 2}, 0),
}
TOKENS_A_SECOND, BURST = 4000, 8000
#: For each case: how many times too high an estimate is, the seconds that an answer takes, and whether the cost is
#: reported.
ESTIMATES = {
    "1 to 4 times too high": ((1, 4), (0.1, 0.4), True),
    "4 times too high": ((4, 4), (0.1, 0.4), True),
    "4 times too high and not reported": ((4, 4), (0.1, 0.4), False),
    "1 to 4 times too high, and too many at once for the burst": ((1, 4), (0.1, 4), True),
}


def seconds_to_raise_and_lower(site, kind, low):
    """From each operation's start, to the first body that starts after raising and the last one after lowering."""
    site.forget_runs()
    raised_at = time.monotonic()
    operations.reset_limit(site.app, kind, "x")
    site.runs(20)
    lowered_at = time.monotonic()
    operations.set_limit(site.app, kind, "x", low)
    time.sleep(2)
    starts = [moment for _, moment in site.runs(0)]
    return min(starts) - raised_at, max(max(starts) - lowered_at, 0)


def changed_limits(rounds):
    count = sized(100_000)
    with site_with_workers(2, **LONG_LINES) as site:
        for kind, (limits, options, low) in LIMITS.items():
            operations.set_limit(site.app, kind, "x", 0)
            send = partial(site.tasks["limited"].apply_async, (0, limits), {"seconds": 0.05}, **options)
            add_copies(site, [send() for _ in range(100 * rounds)][-1], count)  # only the real calls get to run
            times = [seconds_to_raise_and_lower(site, kind, low) for _ in range(rounds)]
            for change, values in zip(("raised", "lowered"), zip(*times, strict=True), strict=True):
                yield Row(f"{count:,} calls behind a {kind}: seconds until a {change} limit holds", "", values)


def at_the_provider(site, too_high, answer_seconds, reports):
    """The share of the rate that real tokens use once the first burst is spent, the worst window, and the 429s."""
    name, random, seconds = f"tokens{next(site.numbers)}", Random(0), sized(720) / 60
    operations.set_limit(site.app, "rate", name, 0)
    with provider(tokens=Quota(TOKENS_A_SECOND, BURST, ALLOWANCE)) as api:
        for number in range(int((BURST + TOKENS_A_SECOND * seconds) / 150)):
            real = random.randint(100, 300)
            prompt, cost = f"{number} {real} {random.uniform(*answer_seconds)}", real * random.uniform(*too_high)
            site.tasks["priced"].delay([name, TOKENS_A_SECOND, BURST, cost], api.server_port, prompt, reports)
        operations.reset_limit(site.app, "rate", name)
        time.sleep(seconds * 0.3)
        began = time.time()
        time.sleep(seconds * 0.7)
        ended = time.time()
        operations.set_limit(site.app, "rate", name, 0)
        time.sleep(answer_seconds[1] + 0.3)
    used = sum(it.tokens for it in api.served if began < it.at < ended) / (TOKENS_A_SECOND * (ended - began))
    worst = worst_window([(it.at, it.tokens) for it in api.served + api.refused], TOKENS_A_SECOND)
    return used, worst / (BURST + TOKENS_A_SECOND * ALLOWANCE), len(api.refused)


def tokens(rounds):
    with bench() as site:
        for _ in range(2):
            site.worker(pool="threads", concurrency=30)
        for case, how in ESTIMATES.items():
            used, worst, refused = zip(*(at_the_provider(site, *how) for _ in range(rounds)), strict=True)
            yield Row(f"Estimates {case}: share of the tokens used", "", used)
            work = f"Estimates {case}: real tokens beyond the rate, in the worst window"
            yield Row(work, "the burst", [max(worst)])
            yield Row(f"Estimates {case}: answers of 429", "", [sum(refused)])


def seconds_to_look(site, result, times=20):
    """For ``demand`` and for ``explain``, as their caller sees it."""

    def timed(look):
        began = time.perf_counter()
        assert all(look() for _ in range(times))
        return (time.perf_counter() - began) / times

    return timed(partial(operations.demand, site.app)), timed(lambda: operations.explain(site.app, result.id).position)


def looking(rounds):
    many, config = sized(1_000_000), LONG_LINES | {"lockable_lease": 3600}
    places = {"in a lane": ([], {"concurrency_key": "long"}), "behind a rate": (["rate api 1/s"], {})}
    for place, (limits, options) in places.items():
        with bench(**config) as small, bench(**config) as large:
            last = {
                site: fill(site, partial(site.tasks["limited"].apply_async, (0, limits), **options), count)[-1]
                for site, count in ((small, FEW), (large, many))
            }
            assert operations.explain(large.app, last[large].id).position > many
            times = interleave(rounds * 5, {site: partial(seconds_to_look, site, last[site]) for site in last})
        for index, name in enumerate(("`demand`", "`explain` of the last")):
            ours, theirs = ([each[index] for each in times[site]] for site in (large, small))
            yield Row.ratio(f"{many:,} calls {place}: time for {name}", f"{FEW:,} calls", ours, theirs)
