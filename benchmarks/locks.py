"""``Lock`` and ``aio.Lock`` beside redis-py's and python-redis-lock's, alone and contended."""

import asyncio
import tempfile
import time
from contextlib import asynccontextmanager
from functools import partial

import redis
import redis.asyncio
import redis_lock

from benchmarks.figures import Row, interleave
from celery_lockable import Lock, RLock, aio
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
ASYNC_LIBRARIES = {OURS: lambda client: aio.Lock("bench", redis=client), "redis-py": LIBRARIES["redis-py"]}


def _warm_lock(server, library):
    lock = LIBRARIES[library](redis.Redis("127.0.0.1", server.port, socket_timeout=60))
    with lock:
        pass
    return lock


def alone(server, library, cycles):
    """The seconds and the round trips of one acquire and release."""
    lock = _warm_lock(server, library)
    replies, began = server.redis.info()["total_writes_processed"], time.perf_counter()
    for _ in range(cycles):
        with lock:
            pass
    seconds, replies = time.perf_counter() - began, server.redis.info()["total_writes_processed"] - replies
    return {"seconds": seconds / cycles, "round_trips": replies / cycles}


def contended(server, library, seconds):
    """Acquisitions a second, and the smallest share of them that a process got."""
    starts = time.monotonic() + 0.3  # by when every process has connected

    def work(_):
        lock, count = _warm_lock(server, library), 0
        time.sleep(max(starts - time.monotonic(), 0))
        while time.monotonic() < starts + seconds:
            with lock:
                count += time.monotonic() < starts + seconds
                time.sleep(HOLD_SECONDS)
        return count

    return _race(work, seconds)


def _race(work, seconds):
    with Forks() as forks:
        counts = forks.race(PROCESSES, work)
    return {"rate": sum(counts) / seconds, "least_share": min(counts) / sum(counts)}


def nested(server, cycles):
    """The round trips of one acquire and release of an ``RLock`` that is already held."""
    lock = RLock("bench", redis=server.url)
    with lock:
        replies = server.redis.info()["total_writes_processed"] + 1  # the reply to this INFO
        for _ in range(cycles):
            with lock:
                pass
        return (server.redis.info()["total_writes_processed"] - replies) / cycles


@asynccontextmanager
async def _warm_async_lock(server, library):
    async with redis.asyncio.Redis(host="127.0.0.1", port=server.port, socket_timeout=60) as client:
        lock = ASYNC_LIBRARIES[library](client)
        async with lock:
            pass
        yield lock


def async_alone(server, library, cycles):
    async def work():
        async with _warm_async_lock(server, library) as lock:
            began = time.perf_counter()
            for _ in range(cycles):
                async with lock:
                    pass
            return (time.perf_counter() - began) / cycles

    return {"seconds": asyncio.run(work())}


def async_contended(server, library, seconds):
    starts = time.monotonic() + 0.4

    async def work():
        async with _warm_async_lock(server, library) as lock:
            count = 0
            await asyncio.sleep(starts - time.monotonic())
            while time.monotonic() < starts + seconds:
                async with lock:
                    count += time.monotonic() < starts + seconds
                    await asyncio.sleep(HOLD_SECONDS)
            return count

    return _race(lambda _: asyncio.run(work()), seconds)


def each(results, library, figure):
    return [figures[figure] for figures in results[library]]


def rows(rounds):
    with tempfile.TemporaryDirectory() as directory:
        server = RedisServer(directory)
        try:
            yield from _synchronous_rows(server, rounds)
            yield from _asyncio_rows(server, rounds)
        finally:
            server.teardown()


def _synchronous_rows(server, rounds):
    lone = interleave(rounds * 3, {name: partial(alone, server, name, 1000) for name in LIBRARIES})
    busy = interleave(rounds, {name: partial(contended, server, name, 1.5) for name in LIBRARIES})
    yield Row("A nested `RLock`: round trips", "", [nested(server, 1000)], at_most=0)
    yield Row("`Lock` alone: round trips", "", each(lone, OURS, "round_trips"))
    times = (each(lone, library, "seconds") for library in (OURS, "redis-py"))
    yield Row.ratio("`Lock` alone: time", "redis-py", *times, at_most=1.15)
    rates = (each(busy, library, "rate") for library in (OURS, "python-redis-lock"))
    yield Row.ratio(f"`Lock` in {PROCESSES} processes: rate", "python-redis-lock", *rates, at_least=1.1)
    for library in LIBRARIES:
        yield Row(f"Smallest share of the {PROCESSES}: {library}", "", each(busy, library, "least_share"))


def _asyncio_rows(server, rounds):
    lone = interleave(rounds * 3, {name: partial(async_alone, server, name, 1000) for name in ASYNC_LIBRARIES})
    busy = interleave(rounds, {name: partial(async_contended, server, name, 1.5) for name in ASYNC_LIBRARIES})
    times = (each(lone, library, "seconds") for library in ASYNC_LIBRARIES)
    yield Row.ratio("`aio.Lock` alone: time", "redis-py's asyncio lock", *times, at_most=1.15)
    rates = (each(busy, library, "rate") for library in ASYNC_LIBRARIES)
    yield Row.ratio(f"`aio.Lock` in {PROCESSES} processes: rate", "redis-py's asyncio lock", *rates, at_least=1)
    for library in ASYNC_LIBRARIES:
        yield Row(f"Smallest share of the {PROCESSES}, asyncio: {library}", "", each(busy, library, "least_share"))
