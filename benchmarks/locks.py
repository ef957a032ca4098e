"""``Lock`` and ``aio.Lock`` beside redis-py's and python-redis-lock's, alone and contended."""

import asyncio
import multiprocessing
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
from tests.support.topologies import running

OURS = "celery_lockable"
PROCESSES = 4
HOLD_SECONDS = 0.001
#: The differences are smaller than a busy machine's swings, so each round is cut into this many short ones.
SLICES = 5
CYCLES, RACE_SECONDS = 1500, 0.5

#: Each makes a lock with a 30 s expiry. Ours also renews it, which the peers are not asked to do.
LIBRARIES = {
    OURS: lambda client: Lock("bench", redis=client),
    "redis-py": lambda client: client.lock("bench", timeout=30),
    "python-redis-lock": lambda client: redis_lock.Lock(client, "bench", expire=30),
}
ASYNC_LIBRARIES = {OURS: lambda client: aio.Lock("bench", redis=client), "redis-py": LIBRARIES["redis-py"]}


def _warm_lock(server, make_lock):
    lock = make_lock(redis.Redis("127.0.0.1", server.port, socket_timeout=60))
    with lock:
        pass
    return lock


def alone(server, make_lock, cycles):
    """The seconds and the round trips of one acquire and release."""
    with Forks() as forks:
        return forks.race(1, lambda _: _time_cycles(server, _warm_lock(server, make_lock), cycles))[0]


def _time_cycles(server, lock, cycles):
    replies, began = server.redis.info()["total_writes_processed"], time.perf_counter()
    for _ in range(cycles):
        with lock:
            pass
    seconds, replies = time.perf_counter() - began, server.redis.info()["total_writes_processed"] - replies
    return {"seconds": seconds / cycles, "round_trips": replies / cycles}


def contended(server, make_lock, seconds):
    """Acquisitions a second, and the smallest share of them that a process got."""
    all_connected = multiprocessing.get_context("fork").Barrier(PROCESSES)

    def work(_):
        lock, count = _warm_lock(server, make_lock), 0
        all_connected.wait()
        ends = time.monotonic() + seconds
        while time.monotonic() < ends:
            with lock:
                count += time.monotonic() < ends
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


def async_contended(server, library, seconds, pause=0):
    """Without a ``pause`` between its turns, a process can take redis-py's lock back before the others look again."""
    all_connected = multiprocessing.get_context("fork").Barrier(PROCESSES)

    async def work():
        async with _warm_async_lock(server, library) as lock:
            all_connected.wait()
            count, ends = 0, time.monotonic() + seconds
            while time.monotonic() < ends:
                async with lock:
                    count += time.monotonic() < ends
                    await asyncio.sleep(HOLD_SECONDS)
                if pause:
                    await asyncio.sleep(pause)
            return count

    return _race(lambda _: asyncio.run(work()), seconds)


def each(results, library, figure):
    return [figures[figure] for figures in results[library]]


def rows(rounds):
    with tempfile.TemporaryDirectory() as directory, running(RedisServer(directory)) as server:
        yield from _synchronous_rows(server, LIBRARIES, rounds * SLICES)


def with_asyncio(rounds):
    with tempfile.TemporaryDirectory() as directory, running(RedisServer(directory)) as server:
        yield from _asyncio_rows(server, rounds * SLICES)


def _synchronous_rows(server, libraries, rounds):
    lone = interleave(rounds, {name: partial(alone, server, make, CYCLES) for name, make in libraries.items()})
    busy = interleave(
        rounds, {name: partial(contended, server, make, RACE_SECONDS) for name, make in libraries.items()}
    )
    yield Row("A nested `RLock`: round trips", "", [nested(server, 1000)])
    yield Row("`Lock` alone: round trips", "", each(lone, OURS, "round_trips"))
    times = (each(lone, library, "seconds") for library in (OURS, "redis-py"))
    yield Row.ratio("`Lock` alone: time", "redis-py", *times)
    rates = (each(busy, library, "rate") for library in (OURS, "python-redis-lock"))
    yield Row.ratio(f"`Lock` in {PROCESSES} processes: rate", "python-redis-lock", *rates)
    for library in LIBRARIES:
        yield Row(f"Smallest share of the {PROCESSES}: {library}", "", each(busy, library, "least_share"))


def _asyncio_rows(server, rounds):
    lone = interleave(rounds, {name: partial(async_alone, server, name, CYCLES) for name in ASYNC_LIBRARIES})
    busy = interleave(rounds, {name: partial(async_contended, server, name, RACE_SECONDS) for name in ASYNC_LIBRARIES})
    times = (each(lone, library, "seconds") for library in ASYNC_LIBRARIES)
    yield Row.ratio("`aio.Lock` alone: time", "redis-py's asyncio lock", *times)
    rates = (each(busy, library, "rate") for library in ASYNC_LIBRARIES)
    yield Row.ratio(f"`aio.Lock` in {PROCESSES} processes: rate", "redis-py's asyncio lock", *rates)
    pausing = {
        name: partial(async_contended, server, name, RACE_SECONDS, pause=HOLD_SECONDS) for name in ASYNC_LIBRARIES
    }
    paused = interleave(rounds, pausing)
    rates = (each(paused, library, "rate") for library in ASYNC_LIBRARIES)
    yield Row.ratio("The same, with 1 ms between a process's turns", "redis-py's asyncio lock", *rates)
    for library in ASYNC_LIBRARIES:
        yield Row(f"Smallest share of the {PROCESSES}, asyncio: {library}", "", each(busy, library, "least_share"))
