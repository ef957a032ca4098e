"""A serial queue's no-op tasks a second, from a backlog that is complete before the first may end.

Two workers of two processes serve everything but the dedicated queue, whose ``-c 1`` worker has the package off.
"""

import itertools
import statistics
import time
from functools import partial

from benchmarks.bench import bench
from benchmarks.figures import Row, interleave, sized

TASKS = 2000
DEDICATED = "a dedicated `-c 1` worker"


def lanes(count):
    return lambda number: {"concurrency_key": number % count}


def drain(site, name, options=lambda number: {}, count=TASKS):
    """The rate, and how many tasks ran before one that was sent earlier."""
    hold, count = f"go-{next(site.numbers)}", sized(count)
    site.forget_runs()
    for number in range(count):
        site.tasks[name].apply_async((number, hold if number < 16 else None), **options(number))
    (site.directory / hold).touch()
    runs = site.runs(count)[count // 10 :]
    return (len(runs) - 1) / (runs[-1][1] - runs[0][1]), sum(a > b for (a, _), (b, _) in itertools.pairwise(runs))


def latency(site, queue):
    """The median time from an ordinary call to its start."""
    site.forget_runs()
    sent = []
    for number in range(30):
        sent.append(time.monotonic())
        site.tasks["plain"].apply_async((number,), queue=queue)
        time.sleep(0.01)
    return statistics.median(moment - sent[number] for number, moment in site.runs(30))


def rows(rounds):
    for broker, label in (("redis", "Redis"), ("rabbitmq", "RabbitMQ")):
        with bench(broker, lockable_serial_queues="serial") as site:
            site.worker("-Q", "dedicated", concurrency=1, lockable_enabled=False)
            site.worker(), site.worker()
            variants = {
                "dedicated": partial(drain, site, "plain", lambda n: {"queue": "dedicated"}),
                "serial": partial(drain, site, "plain", lambda n: {"queue": "serial"}),
            }
            if broker == "redis":
                variants |= {
                    name: partial(drain, site, name, count=500) for name in ("blocking lock", "lock and retry")
                }
            results = interleave(rounds, variants)
            yield from _rate_rows(label, results)
            if broker == "redis":
                yield _latency_row(site, rounds)


def _rate_rows(broker, results):
    rate = {name: [rate for rate, _ in rounds] for name, rounds in results.items()}
    yield Row(f"A dedicated worker on {broker}, tasks a second", "", rate["dedicated"])
    yield Row.ratio(f"Serial queue on {broker}: rate", DEDICATED, rate["serial"], rate["dedicated"])
    if broker == "Redis":
        for recipe in ("blocking lock", "lock and retry"):
            yield Row.ratio(f"Serial queue on {broker}: rate", f"the {recipe} recipe", rate["serial"], rate[recipe])
        for name in ("serial", "blocking lock", "lock and retry"):
            yield Row(f"Tasks out of order: {name}", "", [disorder for _, disorder in results[name]])


def _latency_row(site, rounds):
    site.worker("-Q", "without", lockable_enabled=False), site.worker("-Q", "without", lockable_enabled=False)
    for number in range(100):
        site.tasks["plain"].apply_async((number, "never"), queue="serial")
    times = interleave(rounds * 2, {queue: partial(latency, site, queue) for queue in ("celery", "without")})
    work = "Another queue's latency, beside a blocked serial queue"
    return Row.ratio(work, "workers with the package off", times["celery"], times["without"])
