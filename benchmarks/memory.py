"""Redis's memory for a waiting call."""

from benchmarks.bench import bench
from benchmarks.figures import Row, sized
from benchmarks.million import PLACES


def bytes_per_call(site, name, options):
    count = sized(2000)
    site.redis.flushall()
    for number in range(count):
        site.tasks[name].apply_async((number,), **options)
    return sum(site.redis.memory_usage(key, samples=0) for key in site.redis.keys("*")) / count


def rows(rounds):
    """The figures hardly vary, so each is measured once."""
    with bench() as site:
        for place, call in PLACES.items():
            yield Row(f"A call that waits {place}: Redis's memory, bytes", "", [bytes_per_call(site, *call)])
