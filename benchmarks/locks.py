"""``Lock`` beside redis-py's and python-redis-lock's, alone and contended: ``python -m benchmarks.locks``.

Each round runs every library once, in a rotating order, so that a change in the machine's load falls on all.
"""

import statistics
import tempfile
import time

import redis
import redis_lock

from celery_lockable.locks import Lock
from tests.support.forks import Forks
from tests.support.processes import RedisServer

OURS = "celery_lockable"
PROCESSES = 4
HOLD_SECONDS = 0.001

#: Each makes a lock with a 30 s expiry. Ours also renews it, which the peers are not asked to do.
LIBRARIES = {
    OURS: lambda client: Lock("bench", redis=client),
    "redis-py": lambda client: client.lock("bench", timeout=30),
    "python-redis-lock": lambda client: redis_lock.Lock(client, "bench", expire=30),
}


def _warm_lock(server, library):
    lock = LIBRARIES[library](redis.Redis("127.0.0.1", server.port, socket_timeout=60))
    with lock:
        pass
    return lock


def alone(server, library, cycles):
    """For one acquire and release: the seconds, this process's and Redis's CPU seconds, and the round trips."""
    lock = _warm_lock(server, library)
    before, began, cpu = server.redis.info(), time.perf_counter(), time.process_time()
    for _ in range(cycles):
        with lock:
            pass
    seconds, cpu, after = time.perf_counter() - began, time.process_time() - cpu, server.redis.info()

    def spent(*counters):
        return sum(after[counter] - before[counter] for counter in counters) / cycles

    return {
        "seconds": seconds / cycles,
        "client_cpu": cpu / cycles,
        "redis_cpu": spent("used_cpu_user", "used_cpu_sys"),
        "round_trips": spent("total_writes_processed"),
    }


def contended(server, library, seconds):
    """Acquisitions a second, the smallest and largest share that a process got, and the longest wait."""
    starts = time.monotonic() + 0.3  # by when every process has connected

    def work(_):
        lock, count, longest = _warm_lock(server, library), 0, 0.0
        time.sleep(max(starts - time.monotonic(), 0))
        while (asked := time.monotonic()) < starts + seconds:
            with lock:
                got = time.monotonic()
                time.sleep(HOLD_SECONDS)
            count, longest = count + (got < starts + seconds), max(longest, got - asked)
        return count, longest

    with Forks() as forks:
        counts, waits = zip(*forks.race(PROCESSES, work), strict=True)
    total = sum(counts)
    return {
        "rate": total / seconds,
        "least_share": min(counts) / total,
        "most_share": max(counts) / total,
        "longest_wait": max(waits),
    }


def measure(rounds=7, cycles=2000, seconds=1.5):
    """Return ``{"alone" or "contended": {library: [the figures of each round]}}``."""
    figures = {work: {library: [] for library in LIBRARIES} for work in ("alone", "contended")}
    order = list(LIBRARIES)
    with tempfile.TemporaryDirectory() as directory:
        server = RedisServer(directory)
        try:
            for _ in range(rounds):
                for library in order:
                    figures["alone"][library].append(alone(server, library, cycles))
                for library in order:
                    figures["contended"][library].append(contended(server, library, seconds))
                order.append(order.pop(0))
        finally:
            server.teardown()
    return figures


def _ratio(results, figure, peer):
    ratios = [ours[figure] / theirs[figure] for ours, theirs in zip(results[OURS], results[peer], strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _medians(rounds):
    return {figure: statistics.median(each[figure] for each in rounds) for figure in rounds[0]}


def main():
    figures = measure()
    print("Alone: one acquire and release, median of the rounds")
    for library, rounds in figures["alone"].items():
        m = _medians(rounds)
        print(
            f"  {library:18} {m['seconds'] * 1e6:5.0f} µs, {m['round_trips']:.1f} round trips, "
            f"CPU {m['client_cpu'] * 1e6:.0f} µs here and {m['redis_cpu'] * 1e6:.0f} µs in Redis"
        )
    print(f"  Our time over redis-py's: {_ratio(figures['alone'], 'seconds', 'redis-py')}; the target is at most 1.15")
    print(f"Contended: {PROCESSES} processes, each holding for {HOLD_SECONDS * 1000:g} ms")
    for library, rounds in figures["contended"].items():
        m = _medians(rounds)
        print(
            f"  {library:18} {m['rate']:5.0f} a second, shares of {m['least_share']:.0%} to {m['most_share']:.0%}, "
            f"longest wait {m['longest_wait'] * 1000:.0f} ms"
        )
    ratio = _ratio(figures["contended"], "rate", "python-redis-lock")
    print(f"  Our rate over python-redis-lock's: {ratio}; the target is at least 1.1")


if __name__ == "__main__":
    main()
