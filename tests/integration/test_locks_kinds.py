"""``RLock`` and ``ReadWriteLock``, and permits that a worker takes for a task."""

import re
from pathlib import Path

import pytest
import redis

from celery_lockable import (
    Lock,
    LockableError,
    LockLost,
    LockNotOwned,
    ReadWriteLock,
    RLock,
    Semaphore,
    operations,
    runtime,
)
from celery_lockable.locks.semaphores import InLine
from tests.support.locks import as_in_a_task, hold_for_ever, pass_through, request, scripts_run, wait_for_waiters
from tests.support.waiting import stays, wait_for

RW = "read-write:a"


def test_an_rlock_is_taken_again_through_any_object_with_no_round_trip(server, threads):
    same_redis = redis.Redis.from_url(server.url)
    with RLock("a") as outer:
        before = scripts_run(server)
        with outer, RLock("a") as inner, RLock("a", redis=same_redis):
            assert inner.fence == outer.fence
        assert scripts_run(server) == before
        assert outer.owned()
        assert not threads.submit(outer.acquire, blocking=False).result()
        assert not Lock("a").acquire(blocking=False)
    assert not server.our_keys()
    with pytest.raises(LockNotOwned):
        outer.release()


def test_an_rlock_is_not_entered_through_a_lock_another_redis_or_a_fork(server, forks):
    with Lock("a"), pytest.raises(LockableError, match="already holds"):
        RLock("a").acquire()
    with RLock("a") as here, RLock("a", redis=f"redis://127.0.0.1:{server.port}/5") as there:
        assert here.fence != there.fence
        assert forks.race(1, lambda _: here.acquire(blocking=False)) == [False]


def test_an_rlock_that_ran_out_is_not_entered_again(server):
    lock = RLock("a", lease=0.1, renew=False)
    lock.acquire()
    wait_for(lambda: not server.our_keys())
    for step in (lock.acquire, lock.release):
        with pytest.raises(LockLost):
            step()
    assert pass_through(RLock("a"))


def test_readers_hold_side_by_side_and_a_writer_alone(server, threads):
    def others_get():
        other = ReadWriteLock("a", timeout=0)
        return [side.acquire() and not side.release() for side in (other.read, other.write)]

    lock = ReadWriteLock("a")
    with lock.read, Lock("a"), Semaphore("a", 1):
        assert others_get() == [True, False]
        assert (lock.read.locked(), lock.write.locked()) == (False, True)
        assert (lock.read.owned(), lock.write.owned(), lock.write.fence) == (True, False, None)
        with pytest.raises(LockNotOwned):
            lock.write.release()
    with lock.write:
        assert others_get() == [False, False]
        assert (lock.read.locked(), lock.write.locked()) == (True, True)
    assert not server.our_keys()


def test_readers_and_writers_are_served_in_order_of_arrival(server):
    store, lock = runtime.store_for(), ReadWriteLock("a")
    line = [request(getattr(lock, side), f"t{n}") for n, side in enumerate(["read", "write", *["read"] * 40, "write"])]
    for each in line:
        store.run(each.take_or_wait(30))
    for group in (line[:1], line[1:2], line[2:42], line[42:]):
        assert set(server.redis.zrange(line[0].keys.leases, 0, -1)) == {each.lease.token.encode() for each in group}
        assert all(store.run_all([each.give_up() for each in group]))
    assert not server.our_keys()


@pytest.mark.parametrize(
    ("side", "lapses", "served"),
    [("write", False, [b"t2"]), ("read", False, [b"t2", b"t3"]), ("write", True, [b"t3"])],
)
def test_a_woken_holder_serves_all_who_fit_and_passes_over_a_lapsed_waiter(server, side, lapses, served):
    """It was told who is behind it, so its release can take the script's short way."""
    store, lock = runtime.store_for(), ReadWriteLock("a")
    holder, woken = request(lock.write, "t0"), request(lock.write, "t1+")
    for each in (holder, woken, request(getattr(lock, side), "t2"), request(getattr(lock, side), "t3")):
        store.run(each.take_or_wait(30))
    keys = holder.keys
    store.run(holder.give_up())
    fence = woken.handed_over(server.redis.lpop(keys.wake.replace("t0", "t1+")))
    if lapses:
        server.redis.zadd(keys.waiters, {server.redis.zrange(keys.line, 0, 0)[0]: 1})
    assert store.run(woken.give_up())
    assert sorted(server.redis.zrange(keys.leases, 0, -1)) == served
    assert sorted(server.redis.hkeys(keys.records)) == [b"fence", *served]
    assert int(server.redis.lindex(keys.wake.replace("t0", served[0].decode()), 0)) > fence
    assert all(0 < server.redis.pttl(key) <= 30_000 for key in server.our_keys())


def test_readers_go_in_when_the_writer_ahead_of_them_gives_up(server, threads):
    lock, writer = ReadWriteLock("a"), request(ReadWriteLock("a").write, "writer")
    with lock.read:
        runtime.store_for().run(writer.take_or_wait(30))
        reader = threads.submit(pass_through, lock.read)
        wait_for_waiters(server, 2, RW)
        runtime.store_for().run(writer.give_up())
        assert reader.result(5) > lock.read.fence


@pytest.mark.parametrize(("first", "second"), [("read", "write"), ("write", "read")])
def test_taking_the_other_side_is_an_error_and_not_a_deadlock(server, first, second):
    lock = ReadWriteLock("a")
    with getattr(lock, first) as held:
        for other in (lock, ReadWriteLock("a")):
            with pytest.raises(LockableError, match=f"holds the {first} lock 'a', so it cannot take the {second} lock"):
                getattr(other, second).acquire()
        assert held.owned()
    assert not server.our_keys()


def test_reading_again_behind_a_writer_is_an_error_and_not_a_deadlock(server, threads):
    with ReadWriteLock("a").read:
        writer = threads.submit(pass_through, ReadWriteLock("a").write)
        wait_for_waiters(server, 1, RW)
        with pytest.raises(LockableError, match="already holds the read lock"):
            ReadWriteLock("a").read.acquire()
    assert writer.result(5)


def test_a_killed_reader_lapses_while_live_ones_keep_the_writer_out(server, forks, threads):
    lock, leases = ReadWriteLock("a", lease=2), f"lockable:v1:{{{RW}}}:leases"
    victim = forks.start(hold_for_ever, lock.read)
    with lock.read:
        wait_for(lambda: server.redis.zcard(leases) == 2)
        writer = threads.submit(pass_through, lock.write)
        wait_for_waiters(server, 1, RW)
        victim.kill()
        wait_for(lambda: server.redis.zcard(leases) == 1, timeout=10)
        stays(lambda: lock.read.owned() and not writer.done(), 0.3)
    assert writer.result(5)


def test_operators_see_each_side_and_can_free_it(site):
    lock = ReadWriteLock("a")
    with pytest.raises(LockLost), lock.write:
        assert [(it.kind, it.key, it.state) for it in operations.list_locks(site.app)] == [("read-write", "a", "write")]
        assert operations.release(site.app, "a", kind="read-write")


def test_a_request_keeps_its_turn_and_finds_what_was_handed_to_it(server):
    store = runtime.store_for()
    holder, first, second = (request(Lock("a"), token) for token in ("holder", "first", "second"))
    fence = store.run(holder.take_if_free())
    assert store.run_all([holder.take_if_free(), first.take_if_free()]) == [fence, None]
    turns = [store.run(each.take_or_wait(30)) for each in (first, second, first)]
    assert all(isinstance(turn, InLine) for turn in turns) and turns[0].turn == turns[2].turn < turns[1].turn
    assert [store.run_all([holder.give_up()]) for _ in range(2)] == [[True], [False]]
    assert store.run(request(Lock("a"), "first").take_or_wait(30)) > fence
    assert store.run_all([second.give_up(), first.give_up()]) == [False, True]
    assert not server.our_keys()


def test_a_task_enters_the_rlock_that_its_worker_holds(server):
    with as_in_a_task(RLock("a")):
        before = scripts_run(server)
        assert pass_through(RLock("a")) == RLock("a").fence > 0
        assert scripts_run(server) == before
        with pytest.raises(LockNotOwned, match="the worker holds it"):
            RLock("a").release()
        assert RLock("a").owned()
    assert not RLock("a").acquire(blocking=False)


@pytest.mark.parametrize(
    ("listed", "taken"),
    [
        (Lock("a"), Lock("a", timeout=60)),
        (Lock("a"), RLock("a")),
        (RLock("a"), Lock("a")),
        (Semaphore("a", 2), Semaphore("a", 2)),
        (ReadWriteLock("a").read, ReadWriteLock("a").write),
    ],
)
def test_a_task_does_not_wait_for_what_its_worker_holds(server, listed, taken):
    with as_in_a_task(listed), pytest.raises(LockableError, match="through its task's run_limits"):
        taken.acquire()


def test_every_snippet_in_the_manual_runs(server):
    page = (Path(__file__).parents[2] / "docs" / "locks.md").read_text()
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, names)
    with Lock("on fakeredis"):
        assert not server.our_keys()


@pytest.mark.parametrize("end", ["close", "__next__"])
def test_a_generator_that_ends_on_another_thread_releases_its_lock(server, threads, end):
    """As a web server's thread pool does with a streamed response."""

    def rows():
        with Lock("a"), RLock("b"), RLock("b"):
            yield
        yield

    next(stream := rows())
    assert Lock("a").locked()
    threads.submit(getattr(stream, end)).result()
    assert not server.our_keys()
