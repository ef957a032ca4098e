"""Task locks, when their Redis is 1 ms away each way."""

from benchmarks.scheduler import distant
from benchmarks.throughput import lanes


def rows(rounds):
    works = {
        "A lock, Redis 1 ms away": ("finished", lambda number: {}),
        "A lock and 200 lanes, Redis 1 ms away": ("finished", lanes(200)),
    }
    return distant(rounds, works)
