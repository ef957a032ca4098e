"""``celery_lockable.aio``. conftest.py runs each async test in a loop of its own."""

import asyncio
import gc
import inspect
import itertools
import random
import threading
import time
from contextlib import aclosing, suppress

import pytest
import redis.asyncio

from celery_lockable import (
    ConfigurationError,
    Lock,
    LockableError,
    LockLost,
    LockNotOwned,
    LockTimeout,
    ReadWriteLock,
    RedisUnavailable,
    Semaphore,
    aio,
    runtime,
)
from celery_lockable.locks import asyncio_waiters, waiting
from celery_lockable.objects import Field
from tests.support import topologies
from tests.support.locks import as_in_a_task, hold_for_ever, pass_through, request, scripts_run, wait_for_waiters
from tests.support.proxy import Proxy
from tests.support.waiting import stays, wait_for


@pytest.fixture
def proxy(server):
    proxy = Proxy(server)
    yield proxy
    proxy.teardown()


async def passing(lock):
    async with lock:
        return lock.fence


def soon(work):
    """A waiter that nobody woke would look again only after 10 s."""
    return asyncio.wait_for(work, 6)


async def in_line(server, lock, count=1, tag="lock:a"):
    """Start a task that passes through the lock, and return it once the line is ``count`` long."""
    task = asyncio.create_task(passing(lock))
    await asyncio.to_thread(wait_for_waiters, server, count, tag)
    return task


def holders_and_waiters(server):
    return [server.redis.zcard(f"lockable:v1:{{lock:a}}:{part}") for part in ("leases", "line")]


async def test_a_permit_belongs_to_its_task_and_excludes_threads(server):
    lock = aio.Lock("a")

    async def as_another_task():
        with pytest.raises(LockNotOwned, match="in this asyncio task"):
            await lock.release()
        return await lock.acquire(blocking=False), await lock.owned(), await lock.locked(), lock.fence

    async with lock:
        await lock.extend()
        assert await lock.owned() and lock.fence
        assert await asyncio.create_task(as_another_task()) == (False, False, True, None)
        assert not Lock("a").acquire(blocking=False)
        for again in (lock, aio.Lock("a")):
            with pytest.raises(LockableError, match="this asyncio task already holds"):
                await again.acquire()
        with pytest.raises(LockTimeout):
            await passing(aio.Lock("a", timeout="0.05"))
    assert holders_and_waiters(server) == [0, 0]
    with pytest.raises(LockLost):
        async with lock:
            server.redis.flushall()


async def test_wait_for_and_shield_act_for_the_task_that_called_them(server):
    lock, places = aio.Lock("a"), aio.Semaphore("a", 3)
    assert await asyncio.wait_for(lock.acquire(), 30) and await lock.owned()
    with pytest.raises(LockableError, match="already holds"):
        await soon(asyncio.shield(lock.acquire()))
    await asyncio.shield(lock.release())
    either = await asyncio.gather(places.acquire(), places.acquire(), return_exceptions=True)
    winner, loser = sorted(either, key=lambda outcome: outcome is not True)
    assert winner is True and "already holds" in str(loser)
    await places.release()
    assert not server.our_keys()


async def test_an_rlock_is_entered_again_by_its_task_alone(server):
    async with aio.RLock("a") as outer:
        before = scripts_run(server)
        assert await passing(aio.RLock("a")) == outer.fence
        assert scripts_run(server) == before
        with pytest.raises(LockTimeout):
            await asyncio.create_task(passing(aio.RLock("a", timeout=0)))
        assert await soon(asyncio.shield(outer.acquire()))  # which runs in another task, on behalf of this one
        await outer.release()
        assert await outer.owned()
    assert not server.our_keys()


async def test_a_generator_that_is_left_unfinished_releases_its_own_permit(server):
    """As a streamed response is when its client hangs up. The loop closes it in a task of its own."""
    places = aio.Semaphore("a", 2)

    async def rows():
        async with places:
            yield

    async def stop_early():
        async for _ in rows():
            break
        await asyncio.to_thread(wait_for, lambda: not Semaphore("a", 2).locked(), 5)

    async with places:
        await asyncio.create_task(stop_early())
        assert await places.owned()
    assert not server.our_keys()


async def test_the_wrong_kind_of_with_names_the_right_one(server):
    with pytest.raises(TypeError, match=r"use celery_lockable\.aio"):
        await passing(Lock("a"))
    with pytest.raises(TypeError, match="use `async with`"):
        pass_through(aio.Lock("a"))
    with Lock("a") as lock, pytest.raises(LockNotOwned, match=r"use celery_lockable\.aio"):
        await asyncio.to_thread(lock.release)


async def test_tasks_and_threads_are_served_in_one_order(server, threads):
    waiters = []
    async with aio.Lock("a"):
        for count in (1, 3, 5):
            waiters.append(await in_line(server, aio.Lock("a"), count))
            waiters.append(asyncio.wrap_future(threads.submit(pass_through, Lock("a"))))
            await asyncio.to_thread(wait_for_waiters, server, count + 1)
        before = scripts_run(server)
        await asyncio.to_thread(stays, lambda: scripts_run(server) == before, 0.3)
    fences = await soon(asyncio.gather(*waiters))
    assert fences == sorted(fences)


async def test_the_next_waiter_is_woken_when_the_first_has_left(server):
    async with aio.Lock("a"):
        first, second = await in_line(server, aio.Lock("a")), await in_line(server, aio.Lock("a"), 2)
        first.cancel()
        await asyncio.wait([first])
    assert await soon(second)
    await asyncio.to_thread(wait_for, lambda: not server.our_keys(), 5)


@pytest.mark.parametrize("names", [1, 250])
async def test_a_thousand_waiters_share_a_few_connections(server, names):
    locks = [aio.Lock(name) for name in range(names)]
    await asyncio.gather(*(lock.acquire() for lock in locks))
    waiters = [asyncio.create_task(passing(lock)) for lock in itertools.islice(itertools.cycle(locks), 1000)]
    await asyncio.to_thread(wait_for_waiters, server, 1000 // names, f"lock:{names - 1}")
    await asyncio.gather(*(lock.release() for lock in locks))
    assert all(await asyncio.gather(*waiters))
    assert server.redis.info()["total_connections_received"] < 10


@pytest.mark.parametrize("story", ["free", "handed over", "timed out"])
@pytest.mark.parametrize("cancels", [1, 5])
async def test_a_cancellation_at_any_await_leaves_nothing_held(server, story, cancels):
    """The task is cancelled at its first suspension, then at its second, and so on until it gets through."""
    store, lock = runtime.store_for(), aio.RLock("a", timeout=0.1 if story == "timed out" else None)
    blocker, contended = request(lock, "blocker"), story != "free"

    async def use_every_method():
        with suppress(LockTimeout):
            async with lock, lock:
                await lock.extend()
                assert await lock.owned() and await lock.locked()

    class Cancelling:
        def __init__(self, at):
            self.at, self.steps = at, use_every_method()

        def __await__(self):
            advance, news = self.steps.send, None
            for count in itertools.count():
                try:
                    awaited = advance(news)
                except StopIteration:
                    return
                if story == "handed over" and count == 1:  # the task sleeps in line, and its permit comes just now
                    store.run(blocker.give_up())
                if self.at <= count < self.at + cancels:
                    asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
                try:
                    advance, news = self.steps.send, (yield awaited)
                except asyncio.CancelledError as error:
                    advance, news = self.steps.throw, error

    for forgets_scripts in (False, True):
        for at in itertools.count():
            if contended:
                store.run(blocker.take_if_free())
            if forgets_scripts:  # so that the acquire is sent twice, and the clean-up once
                server.redis.script_flush()
                store.run(request(lock, "nobody").give_up())
            (ending,) = await asyncio.gather(Cancelling(at), return_exceptions=True)
            store.run(blocker.give_up())
            await lock.locked()
            wait_for(lambda: holders_and_waiters(server) == [0, 0], 5)
            if not isinstance(ending, asyncio.CancelledError):
                break
        assert ending is None and at >= {"free": 5, "handed over": 6, "timed out": 2}[story]


async def test_waiters_are_told_if_redis_refuses_to_let_them_block(server):
    lock = aio.Lock("a", redis=topologies.add_user(server, "app", "~* +@all -blpop"))
    async with lock:
        with pytest.raises(LockableError, match="blpop"):
            await soon(asyncio.create_task(passing(lock)))
    assert holders_and_waiters(server) == [0, 0]


async def test_waiters_are_told_if_redis_falls_silent(server, proxy):
    lock = aio.Lock("a", lease=1.5, redis=proxy.url + "?socket_timeout=1")
    async with aio.Lock("a"):
        waiters = [await in_line(server, lock, count) for count in (1, 2)]
        proxy.cut()
        endings = await soon(asyncio.gather(*waiters, return_exceptions=True))
    assert [type(ending) for ending in endings] == [RedisUnavailable] * 2


async def test_a_killed_reader_lapses_while_a_live_task_keeps_the_writer_out(server, forks):
    lock, leases = aio.ReadWriteLock("a", lease=2), "lockable:v1:{read-write:a}:leases"
    victim = forks.start(lambda: asyncio.run(lock.read(asyncio.sleep)(600)))
    async with lock.read:
        with pytest.raises(LockableError, match="cannot take the write lock"):
            await lock.write.acquire()
        await asyncio.to_thread(wait_for, lambda: server.redis.zcard(leases) == 2)
        writer = await in_line(server, lock.write, tag="read-write:a")
        victim.kill()
        await asyncio.to_thread(wait_for, lambda: server.redis.zcard(leases) == 1, 10)
        await asyncio.to_thread(stays, lambda: not writer.done(), 0.3)
    assert await soon(writer)


async def test_a_holder_that_overran_reports_that_even_if_its_release_is_cancelled(server, caplog):
    async def overrun():
        async with aio.Lock("a", lease=0.1, renew=False):
            await asyncio.to_thread(wait_for, lambda: not server.our_keys())
            asyncio.current_task().cancel()

    await soon(asyncio.wait([task := asyncio.create_task(overrun())]))
    assert task.cancelled()
    assert "Lost the lease on lock 'a'" in caplog.text


async def test_a_silent_redis_blocks_neither_the_loop_nor_a_cancellation(server, proxy):
    lock = aio.Lock("a", redis=proxy.url + "?socket_timeout=60")
    await passing(lock)
    proxy.cut_after(b"EVALSHA")
    task = asyncio.create_task(passing(lock))
    await asyncio.to_thread(wait_for, lambda: holders_and_waiters(server) == [1, 0])
    task.cancel()
    await soon(asyncio.wait([task]))
    proxy.mend()
    wait_for(lambda: not server.our_keys(), 5)  # with no help from the loop


async def test_waiters_outlive_dropped_connections_and_are_told_of_an_outage(server):
    async with aio.Lock("a"):
        waiter = await in_line(server, aio.Lock("a"))
        await asyncio.to_thread(wait_for, lambda: server.redis.info()["blocked_clients"] == 1)
        server.drop_connections()
        server.redis.script_flush()
    assert await soon(waiter)
    holder = aio.Lock("a")
    await holder.acquire()
    waiters = [await in_line(server, aio.Lock("a"), count) for count in (1, 2)]
    server.kill()
    endings = await soon(asyncio.gather(*waiters, holder.release(), return_exceptions=True))
    assert [type(ending) for ending in endings] == [RedisUnavailable] * 3


async def test_a_holder_keeps_its_lock_while_its_loop_is_blocked_and_a_waiter_outlasts_its_lease(server):
    async with aio.Lock("a", lease=2) as lock:
        waiter = await in_line(server, aio.Lock("a", lease=2))
        stays(Lock("a").locked, 2.5)
        assert await lock.owned()
    assert await soon(waiter)


async def test_a_killed_holder_and_an_ended_task_free_the_lock_within_a_lease(server, forks):
    holder = forks.start(hold_for_ever, Lock("a", lease=0.3))
    wait_for(Lock("a").locked)

    async def forget_to_release():
        return await aio.Lock("a", lease=0.3).acquire()

    forgetful = asyncio.create_task(forget_to_release())
    holder.kill()
    assert await soon(forgetful) and await soon(passing(aio.Lock("a")))


def test_a_closed_loop_frees_what_it_held_and_waited_for(server):
    lock, loop = aio.Lock("a", lease=2), asyncio.new_event_loop()

    async def hold():
        async with lock:
            await asyncio.sleep(600)

    tasks = [loop.create_task(hold()) for _ in range(3)]
    loop.run_until_complete(asyncio.to_thread(wait_for_waiters, server, 2))
    loop.close()

    async def hold_while_they_are_collected():
        assert await lock.acquire(timeout=15)
        for task in tasks:
            task.get_coro().close()
        assert await lock.owned()
        await lock.release()

    asyncio.run(hold_while_they_are_collected())
    tasks.clear()
    gc.collect()


def test_loops_in_threads_and_forks_share_one_object(server, threads, forks):
    lock = aio.Lock("a")

    @lock
    async def add_one():
        total = int(server.redis.get("total") or 0)
        await asyncio.sleep(0)
        server.redis.set("total", total + 1)

    async def add_twenty():
        await soon(asyncio.gather(*(add_one() for _ in range(20))))

    async def fork_while_holding_and_waiting():
        async with lock:
            waiter = await in_line(server, lock)
            child = forks.start(lambda: lock.fence or asyncio.run(add_twenty()))
            await asyncio.to_thread(wait_for_waiters, server, 21)
        await soon(waiter)
        return child

    child = asyncio.run(fork_while_holding_and_waiting())
    list(threads.map(lambda _: asyncio.run(add_twenty()), range(3)))
    child.join(30)
    assert server.redis.get("total") == b"80"


async def test_a_waiter_is_woken_though_the_listening_thread_was_starved_as_it_joined(server, monkeypatch):
    is_starved, may_go_on, block = threading.Event(), threading.Event(), asyncio_waiters.block

    def starve_and_block(*arguments):
        is_starved.set(), may_go_on.wait(30)
        return block(*arguments)

    monkeypatch.setattr(asyncio_waiters, "block", starve_and_block)
    first, second = aio.Lock("a"), aio.Lock("b")
    async with first:
        others = [await in_line(server, first, count) for count in (1, 2)]
        await asyncio.to_thread(is_starved.wait, 30)
        async with second:
            waiter = await in_line(server, second, tag="lock:b")
            await asyncio.sleep(1.5)
            may_go_on.set()
        await soon(waiter)
    await soon(asyncio.gather(*others))


def test_a_seeded_history_of_readers_and_writers_has_no_overlap_and_starves_nobody(server, forks):
    """Two processes use threads' locks and two use tasks'. Some of the tasks are cancelled."""

    def note(*event):
        server.redis.rpush("history", " ".join(map(str, event)))

    def plan(seed):
        chance = random.Random(seed)
        for step in range(25):
            yield f"{seed}.{step}", chance.choice(["read"] * 3 + ["write"]), chance.random() / 300, chance.random()

    async def visit(who, side, seconds):
        async with getattr(aio.ReadWriteLock("a"), side) as lock:
            note("in", who, side, lock.fence)
            try:
                await asyncio.sleep(seconds)
            finally:
                note("out", who, side, 0)

    async def as_task(seed):
        for who, side, seconds, luck in plan(seed):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(visit(who, side, seconds), luck / 20 if luck < 0.2 else None)

    async def as_tasks(number):
        await asyncio.gather(*(as_task(10 * number + task) for task in range(3)))

    def work(number):
        if number > 1:
            return asyncio.run(as_tasks(number))
        for who, side, seconds, _ in plan(number):
            with getattr(ReadWriteLock("a"), side) as lock:
                note("in", who, side, lock.fence)
                time.sleep(seconds)
                note("out", who, side, 0)

    joins, grants = [], []
    with server.redis.monitor() as monitor:
        forks.race(4, work)
        server.redis.echo("end")
        while (words := monitor.next_command()["command"].split()) != ["ECHO", "end"]:
            if words[0] == "ZADD" and words[1].endswith(":line"):
                joins.append(words[3])
            elif words[0] == "ZREM" and words[1].endswith(":line"):
                grants.append(("left", words[2], len(joins)))
            elif words[0] == "HSET" and words[2] != "fence":
                grants.append(("granted", words[2], len(joins)))

    inside, most, fences = {}, 0, [0]
    for event, who, side, fence in (entry.decode().split() for entry in server.redis.lrange("history", 0, -1)):
        if event == "out":
            del inside[who]
            continue
        inside[who] = side
        assert len(inside) == 1 or "write" not in inside.values()
        assert side == "read" or int(fence) > max(fences)
        most, fences = max(most, len(inside)), [*fences, int(fence)]
    assert most > 1 and len(fences) > 150
    gone = set()
    for event, token, joined in grants:
        if event == "granted":
            assert next((waiter for waiter in joins[:joined] if waiter not in gone), token) == token
        gone.add(token)
    assert len(joins) > 100


async def test_a_decorated_function_keeps_its_signature_and_only_an_async_one_is_taken(server):
    @aio.Semaphore("a", 1)
    async def double(number, *, factor=2):
        assert await aio.Semaphore("a", 1).locked()
        return number * factor

    async def generator():
        async with aio.Lock("a"):
            yield

    assert await double(4) == 8
    assert inspect.iscoroutinefunction(double) and str(inspect.signature(double)) == "(number, *, factor=2)"
    for function in (pass_through, generator, None):
        with pytest.raises(ConfigurationError, match="must be an async function"):
            aio.Lock("a")(function)
    async with aclosing(generator()) as steps:
        await anext(steps)
    assert not server.our_keys()


async def test_a_field_can_be_any_kind_of_lock(server):
    class Repo:
        id, lock, files = 7, Field(aio.Lock), Field(aio.ReadWriteLock)

    await Repo().lock.acquire()
    await Repo().files.read.acquire()
    await Repo().lock.release()
    await Repo().files.read.release()
    assert not server.our_keys()


async def test_a_loop_in_a_task_does_not_wait_for_what_its_worker_holds(server):
    with as_in_a_task(Lock("a")), pytest.raises(LockableError, match="through its task's run_limits"):
        await aio.Lock("a").acquire()


async def test_a_client_that_a_thread_cannot_copy_is_refused():
    class Special(redis.asyncio.Connection):
        pass

    client = redis.asyncio.Redis(connection_pool=redis.asyncio.ConnectionPool(connection_class=Special))
    with pytest.raises(ConfigurationError, match="give a URL or a synchronous client"):
        await aio.Lock("a", redis=client).acquire()


async def test_a_blocking_wait_on_a_loop_warns_once(server, caplog, monkeypatch):
    monkeypatch.setattr(waiting.ThreadWaiter, "has_warned", False)
    with Lock("a"):
        await asyncio.to_thread(Lock("a").acquire, timeout=0.2)
        assert not caplog.text
        for _ in range(2):
            Lock("a").acquire(timeout=0.2)
    assert caplog.text.count("use celery_lockable.aio") == 1
