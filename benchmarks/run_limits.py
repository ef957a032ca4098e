"""Run limits: how closely they are kept, how fully they are used, and what they cost.

Each backlog is complete before its first call may start, so that sending it takes nothing from the workers.
"""

import itertools
import time
from contextlib import contextmanager
from functools import partial

import psutil

from benchmarks.bench import bench
from benchmarks.figures import Row, interleave, sized
from benchmarks.filling import add_copies
from benchmarks.limited_tasks import RATE
from celery_lockable import RateLimit, operations
from tests.support.victim import excess, victim

#: Seconds, for the way from Redis to the API.
ALLOWANCE = 0.05
KEYS = 50


@contextmanager
def site_with_workers(count, concurrency=2, **config):
    with bench(**config) as site:
        site.app.set_current()
        for _ in range(count):
            site.worker(concurrency=concurrency)
        yield site


def at_the_api(site, rate, burst, keys, seconds=4):
    """The share of the rate that arrives, and the calls by which the worst window of any length is over."""
    name, count = f"api{next(site.numbers)}", rate * seconds + burst
    site.forget_runs()
    RateLimit(name, rate).back_off(3600)
    with victim(most=int(burst + rate * (1 + ALLOWANCE))) as api:
        for number in range(count):
            key = {"concurrency_key": number % keys} if keys else {}
            arguments = (number, [f"rate {name} {rate} {burst}"])
            site.tasks["limited"].apply_async(arguments, {"port": api.server_port}, **key)
        site.wait_until_read()
        operations.end_back_off(site.app, name)
        psutil.cpu_percent()
        site.runs(count)
        busy = psutil.cpu_percent()
    times = sorted(api.accepted["/"] + api.refused)
    used = (count - burst) / (times[-1] - times[0]) / rate
    return used, max(excess(times, rate, burst, ALLOWANCE), 0), len(api.refused), busy


def rates(rounds, keys=0):
    with site_with_workers(3) as site:
        for rate, burst in ((1, 1), (20, 1), (200, 10)):
            used, over, refused, busy = zip(*(at_the_api(site, rate, burst, keys) for _ in range(rounds)), strict=True)
            work = f"A rate of {rate}/s" + (f" over {keys} concurrency keys" if keys else "")
            yield Row(f"{work}: share used", "", used)
            yield Row(f"{work}: calls over, in the worst window", "", [max(over)])
            yield Row(f"{work}: answers of 429", "", [sum(refused)])
            yield Row(f"{work}: the machine's processors in use, in percent", "", busy)


def rates_with_keys(rounds):
    return rates(rounds, KEYS)


def other_ways(rounds, count=100):
    """One limit of 20 a second, kept in three ways."""

    def run(name):
        site.forget_runs(), site.redis.delete("retries")
        with victim(most=int(1 + RATE * (1 + ALLOWANCE))) as api:
            for number in range(count):
                site.tasks[name].delay(number, [f"rate api {RATE}"], port=api.server_port)
            site.runs(count)
        times = api.accepted["/"] + api.refused
        busiest = max(sum(start <= it < start + 1 for it in times) for start in times)
        return busiest, len(api.refused), int(site.redis.get("retries") or 0)

    ways = {"limited": "`RateLimit`", "rate_limit": "Celery's `rate_limit`", "count and retry": "Count and retry"}
    with site_with_workers(3) as site:
        for name, results in interleave(rounds, {name: partial(run, name) for name in ways}).items():
            figures = ("calls in the busiest second", "answers of 429", "retries")
            for figure, values in zip(figures, zip(*results, strict=True), strict=True):
                yield Row(f"{ways[name]} at {RATE}/s, {count} calls: {figure}", "", values)


def share_used(site, limit, permits, keys, seconds):
    """The time that the bodies sleep, as a share of what the permits allow. With no ``limit``, calls are plain."""
    hold, count = f"go-{next(site.numbers)}", int(1.5 / seconds) * permits
    site.forget_runs()
    for number in range(count):
        key = {"concurrency_key": number % keys} if keys else {}
        site.tasks["limited"].apply_async((number, [limit] if limit else []), {"seconds": seconds, "hold": hold}, **key)
    if limit:  # plain calls stay in the broker
        site.wait_until_read()
    (site.directory / hold).touch()
    starts = sorted(moment for _, moment in site.runs(count))
    site.wait_until_done()
    return seconds * (count - permits) / (sum(starts[-permits:]) - sum(starts[:permits]))


def full_use(rounds):
    with site_with_workers(3, concurrency=4) as site:
        for name, limit, permits in (("`Lock`", "lock a", 1), ("`Semaphore` of 6", "semaphore a 6", 6)):
            for seconds, keys in itertools.product((0.1, 0.25), (0, KEYS)):
                used = [share_used(site, limit, permits, keys, seconds) for _ in range(rounds)]
                work = f"A {name}, tasks of {seconds * 1000:g} ms" + (f" over {keys} concurrency keys" if keys else "")
                yield Row(f"{work}: share used", "", used)


def processor_seconds(site):
    """Of Redis, and of the workers' main processes."""
    redis = site.redis.info("cpu")
    workers = sum(sum(psutil.Process(worker.pid).cpu_times()[:2]) for worker in site.processes)
    return redis["used_cpu_sys"] + redis["used_cpu_user"] + workers


def names(rounds, count=200):
    """Every name in use has a rate that is spent, and a call that sleeps in its line."""

    def cost(site):
        site.forget_runs()
        before, fresh = processor_seconds(site), next(site.numbers)
        for number in range(count):
            site.tasks["limited"].delay(number, [f"rate fresh{fresh}-{number} 1/s"])
        site.runs(count)
        return processor_seconds(site) - before

    with site_with_workers(1) as few, site_with_workers(1) as many:
        for site, in_use in ((few, 10), (many, sized(10_000))):
            site.app.set_current()
            for number in range(in_use):
                RateLimit(f"account{number}", "1/h").acquire()
                site.tasks["limited"].delay(number, [f"rate account{number} 1/h"])
            site.wait_until_read()
        results = interleave(rounds * 4, {"few": partial(cost, few), "many": partial(cost, many)})
    yield Row.ratio("A call's processor time, with 10,000 names in use", "10", results["many"], results["few"])


def light(rounds, seconds=3):
    """Two backlogs behind a rate of one a second, side by side."""

    def commands(site):
        return site.redis.info("stats")["total_commands_processed"]

    with site_with_workers(1) as short, site_with_workers(1) as long:
        sites = {100: short, 100_000: long}
        for count, site in sites.items():
            calls = [site.tasks["limited"].delay(number, ["rate api 1/s"]) for number in range(100)]
            add_copies(site, calls[-1], sized(count - 100))
            site.runs(1)
        before = {count: commands(site) for count, site in sites.items()}
        messages = []
        for _ in range(rounds * seconds * 20):
            time.sleep(0.05)
            messages.append(long.redis.llen("celery") + long.redis.hlen("unacked"))
            short.redis.llen("celery"), short.redis.hlen("unacked")
        spent = {count: commands(site) - before[count] for count, site in sites.items()}
        memory = {count: psutil.Process(site.processes[0].pid).memory_info().rss for count, site in sites.items()}
    yield Row("100,000 calls behind 1/s: most messages in the broker and the worker", "", [max(messages)])
    for figure, values in (("Redis's commands", spent), ("the worker's memory", memory)):
        yield Row.ratio(f"100,000 calls behind 1/s: {figure}", "100 calls", [values[100_000]], [values[100]])
