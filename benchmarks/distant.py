"""One worker of eight processes, whose broker is on loopback and whose lock's Redis is 1 ms away each way."""

from functools import partial

from benchmarks.bench import bench
from benchmarks.figures import Row, interleave
from benchmarks.throughput import drain


def lanes(number):
    return {"concurrency_key": number % 200}


def rows(rounds):
    with bench(own_lock_redis=True) as site:
        site.worker(concurrency=8, lockable_redis=site.relay(0.001).url)
        variants = {
            "plain": partial(drain, site, "plain"),
            "A lock": partial(drain, site, "finished"),
            "200 lanes": partial(drain, site, "lockable", lanes),
            "A lock and 200 lanes": partial(drain, site, "finished", lanes),
        }
        rates = {name: [rate for rate, _ in results] for name, results in interleave(rounds, variants).items()}
    for work, target in (("A lock", 0.5), ("200 lanes", 0.5), ("A lock and 200 lanes", 0.4)):
        yield Row.ratio(f"{work}, Redis 1 ms away: rate", "plain Celery", rates[work], rates["plain"], at_least=target)
