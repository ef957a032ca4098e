import inspect
import json
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import redis
from celery import Celery

from celery_lockable import (
    ConfigurationError,
    LockableError,
    LockLost,
    LockNotOwned,
    LockTimeout,
    RedisUnavailable,
    signals,
)
from celery_lockable.locks import Lock, Semaphore, holdings
from celery_lockable.store.connections import Link
from celery_lockable.store.keys import Keys
from celery_lockable.store.scripts import script
from tests.support.locks import hold_for_ever, pass_through, scripts_run, wait_for_waiters
from tests.support.processes import RedisServer
from tests.support.waiting import stays, wait_for


def deadlines(server, part, tag="lock:a"):
    """In seconds since the epoch."""
    return [score / 1000 for _, score in server.redis.zrange(f"lockable:v1:{{{tag}}}:{part}", 0, -1, withscores=True)]


def test_a_held_lock_keeps_others_out_until_it_is_released(server):
    mine, theirs = Lock("a"), Lock("a")
    assert (mine.locked(), mine.owned(), mine.fence) == (False, False, None)
    assert mine.acquire() is True
    assert theirs.acquire(blocking=False) is False
    assert (mine.locked(), mine.owned(), theirs.locked(), theirs.owned()) == (True, True, True, False)
    mine.release()
    assert (mine.locked(), mine.owned(), mine.fence) == (False, False, None)
    assert pass_through(theirs)
    assert not server.our_keys()


def test_an_uncontended_lock_takes_two_round_trips(server):
    lock = Lock("a")
    pass_through(lock)
    with server.redis.monitor() as monitor:
        pass_through(lock)
        server.redis.echo("end")
        seen = iter(lambda: monitor.next_command(), None)
        sent = []
        while (entry := next(seen))["command"] != "ECHO end":
            sent += [entry["command"].split()[0]] if entry["client_type"] != "lua" else []
    assert [command for command in sent if command not in ("CLIENT", "HELLO")] == ["EVALSHA", "EVALSHA"]


def test_racing_processes_never_overlap_and_their_fences_grow(server, forks):
    def work(_):
        for _ in range(50):
            with Lock("a") as lock:
                server.redis.set("total", int(server.redis.get("total") or 0) + 1)
                server.redis.rpush("fences", lock.fence)

    forks.race(4, work)
    fences = [int(fence) for fence in server.redis.lrange("fences", 0, -1)]
    assert server.redis.get("total") == b"200"
    assert fences == sorted(set(fences))
    assert not server.our_keys()


def test_fences_grow_after_redis_has_forgotten_everything(server):
    before = pass_through(Lock("a"))
    server.restart()
    assert pass_through(Lock("a")) > before


def test_a_semaphore_admits_its_limit_and_no_more(server, forks):
    def work(_):
        most = 0
        for _ in range(15):
            with Semaphore("a", 3):
                most = max(most, server.redis.incr("inside"))
                time.sleep(0.01)
                server.redis.decr("inside")
        return most

    assert max(forks.race(6, work)) == 3
    assert not server.our_keys()


def test_a_semaphore_is_locked_when_every_place_is_taken(server):
    first, second = Semaphore("a", 2), Semaphore("a", "2")
    with first:
        assert not first.locked()
        with second:
            assert first.locked()
            assert second.fence > first.fence
            assert not Semaphore("a", 2).acquire(blocking=False)


def test_locks_semaphores_and_odd_names_do_not_collide(server):
    names = ["a", "A", "a ", "a}", "{a}", "a}:leases", "a\n'%s", "é*"]
    locks = [kind for name in names for kind in (Lock(name), Semaphore(name, 1))]
    assert all(lock.acquire(blocking=False) for lock in locks)
    for lock in locks:
        lock.release()
    assert not server.our_keys()


def test_the_record_tells_operators_who_holds_it_and_leaves_waiters_out(server, threads):
    with Lock("a") as lock:
        waiter = threads.submit(pass_through, Lock("a"))
        wait_for_waiters(server, 1)
        (token,) = server.redis.zrange("lockable:v1:{lock:a}:leases", 0, -1)
        record = json.loads(server.redis.hget("lockable:v1:{lock:a}:records", token))
        assert record["host"].endswith(f":{os.getpid()}")
        assert int(record["fence"]) == lock.fence
        assert abs(record["since"] / 1000 - time.time()) < 30
        assert all(server.redis.pttl(key) > 0 for key in server.our_keys())
    waiter.result(30)


def test_waiters_are_served_in_order_and_a_newcomer_goes_last(server, threads):
    with Lock("a"):
        waiters = []
        for count in range(1, 7):
            waiters.append(threads.submit(pass_through, Lock("a")))
            wait_for_waiters(server, count)
    newcomer = pass_through(Lock("a"))
    fences = [*(waiter.result(30) for waiter in waiters), newcomer]
    assert fences == sorted(fences)


def test_a_waiter_is_woken_and_does_not_poll(server, threads):
    with Lock("a"):
        waiter = threads.submit(pass_through, Lock("a"))
        wait_for(lambda: server.redis.info("clients")["blocked_clients"] == 1)
        before = scripts_run(server)
        stays(lambda: scripts_run(server) == before, 0.5)
    assert waiter.result(5)  # unwoken, it would look again after 10 s


def test_a_wait_outlasts_the_socket_timeout(server, threads):
    client = redis.Redis("127.0.0.1", server.port, socket_timeout=0.5)
    with Lock("a"):
        waiter = threads.submit(pass_through, Lock("a", redis=client))
        wait_for_waiters(server, 1)
        stays(lambda: not waiter.done(), 1.8)
    assert waiter.result(30)


def test_a_bounded_wait_gives_up_and_leaves_the_line(server):
    with Lock("a"):
        held = server.our_keys()
        began = time.monotonic()
        assert Lock("a", timeout=60).acquire(timeout=0.2) is False
        assert 0.2 <= time.monotonic() - began < 5
        assert Lock("a", timeout="0.01").acquire() is False
        with pytest.raises(LockTimeout, match=r"the lock 'a' did not become free within 0\.05 s"):
            pass_through(Lock("a", timeout=timedelta(milliseconds=50)))
        with pytest.raises(LockTimeout):
            Lock("a", timeout=0)(pytest.fail)()
        assert server.our_keys() == held


@pytest.mark.parametrize("unbounded", [None, -1, " -1"])
def test_a_call_can_lift_the_objects_timeout(server, threads, unbounded):
    lock = Lock("a", timeout=0)
    with Lock("a"):
        waiter = threads.submit(lambda: lock.acquire(timeout=unbounded) and lock.release() is None)
        wait_for_waiters(server, 1)
    assert waiter.result(30)


def test_an_interrupted_waiter_leaves_the_line_at_once(server, forks):
    def wait():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        hold_for_ever(Lock("a"))

    with Lock("a"):
        waiter = forks.start(wait)
        wait_for(lambda: server.redis.info("clients")["blocked_clients"] == 1)
        os.kill(waiter.pid, signal.SIGINT)
        waiter.join(30)
    assert not server.our_keys()


def test_a_live_holder_and_a_live_waiter_outlast_their_leases(server, threads):
    with Lock("a", lease=2) as lock:
        first = threads.submit(pass_through, Lock("a", lease=2))
        wait_for_waiters(server, 1)
        second = threads.submit(pass_through, Lock("a"))
        stays(lambda: lock.owned() and not first.done(), 4.2)
    assert first.result(30) < second.result(30)


def test_a_dead_holder_delays_the_rest_by_one_lease(server, forks):
    holder = forks.start(hold_for_ever, Lock("a", lease=2))
    wait_for(Lock("a").locked)
    holder.kill()
    holder.join()
    (lapses,) = deadlines(server, "leases")
    assert lapses <= time.time() + 2
    assert lapses <= pass_through(Lock("a")) / 1e6 < lapses + 3  # a fence is the time of the grant


@pytest.mark.parametrize("ms_in_line", [1, 30000])
def test_a_lease_that_ends_within_the_script_means_look_again(server, ms_in_line):
    """The script's clock is set back, so a deadline that it takes for the future has passed for PEXPIREAT."""
    keys, then = Keys("lockable").semaphore("lock", "a", "mine"), server.redis.time()[0] - 5
    late = script("semaphore/acquire").text.replace(b"redis.call('TIME')", b"{'%d', '0'}" % then)
    server.redis.zadd(keys.leases, {"dead": then * 1000 + 1})
    _, wait = server.redis.eval(late, len(keys), *keys, "mine 1 host", 30000, ms_in_line)
    assert wait == 0


def test_many_dead_waiters_delay_the_rest_by_one_lease_in_all(server, forks):
    with Lock("a"):
        waiters = [forks.start(hold_for_ever, Lock("a", lease=1)) for _ in range(6)]
        wait_for_waiters(server, 6)
        for waiter in waiters:
            waiter.kill()
            waiter.join()
    began = time.monotonic()
    pass_through(Lock("a"))
    assert time.monotonic() - began < 4  # a lease for each would be 6 s
    assert not server.our_keys()


def test_a_waiter_with_a_long_lease_waits_under_the_apps_and_then_gets_its_own(server, threads):
    def hold():
        with Lock("a", lease=3600, renew=False):
            return deadlines(server, "leases")[0] - time.time()

    with Lock("a"):
        waiter = threads.submit(hold)
        wait_for_waiters(server, 1)
        assert deadlines(server, "waiters")[0] <= time.time() + 30
    assert waiter.result(30) > 3500


def test_a_waiter_that_was_frozen_gets_its_turn_back(server, forks, threads):
    with Lock("a"):
        first = forks.start(lambda: server.redis.set("first", pass_through(Lock("a", lease=2))))
        wait_for_waiters(server, 1)
        os.kill(first.pid, signal.SIGSTOP)
        second = threads.submit(pass_through, Lock("a"))
        wait_for(lambda: [ends > time.time() + 5 for ends in deadlines(server, "waiters")] == [True])
        os.kill(first.pid, signal.SIGCONT)
        wait_for_waiters(server, 2)
    assert second.result(30) > int(wait_for(lambda: server.redis.get("first")))


def test_a_thread_that_ends_without_releasing_counts_as_dead(server):
    thread = threading.Thread(target=Lock("a", lease=0.3).acquire)
    thread.start()
    thread.join()
    assert pass_through(Lock("a", timeout=10))


def test_only_the_owner_can_release_or_extend(server, threads, forks):
    def attempt(lock):
        for method in (lock.release, lock.extend):
            with pytest.raises(LockNotOwned, match="has not acquired it in this thread"):
                method()
        return lock.owned(), lock.fence

    with Lock("a") as lock:
        assert attempt(Lock("a")) == threads.submit(attempt, lock).result() == (False, None)
        assert forks.race(1, lambda _: attempt(lock)) == [(False, None)]
        assert lock.owned()
    assert attempt(lock) == (False, None)


def test_a_holder_that_overran_is_told_and_leaves_its_successor_alone(server, caplog):
    slow, lost = Lock("a", lease=0.1, renew=False), []

    def receiver(sender, key, **_):
        lost.append((sender, key))

    signals.lease_lost.connect(receiver)
    slow.acquire()
    with Lock("a") as successor:
        assert not slow.owned()
        assert slow.fence < successor.fence
        for method in (slow.extend, slow.release):
            with pytest.raises(LockLost, match=r"the lock 'a' was lost .* lease of 0\.1 s"):
                method()
        assert successor.owned()
    assert lost.count(("lock", "a")) == 1
    assert "Lost the lease on lock 'a'" in caplog.text


def test_a_block_that_overran_raises_unless_it_has_an_error_of_its_own(server):
    with pytest.raises(LockLost), Lock("a"):
        server.redis.flushall()
    with pytest.raises(ZeroDivisionError), Lock("a"):
        server.redis.flushall()
        raise ZeroDivisionError


def test_an_exception_frees_the_lock(server):
    with pytest.raises(ZeroDivisionError), Lock("a"):
        raise ZeroDivisionError
    assert not server.our_keys()


def test_extend_lengthens_a_lock_that_does_not_renew(server):
    with Lock("a", lease=20, renew=False) as lock:
        lock.extend("100")
        assert 90 < deadlines(server, "leases")[0] - time.time() <= 100
        lock.extend()
        assert 10 < deadlines(server, "leases")[0] - time.time() <= 20


def test_extend_never_cuts_a_renewing_lock_short(server):
    with Lock("a") as lock:
        lock.extend(0.1)
        assert deadlines(server, "leases")[0] - time.time() > 20


def test_one_decorator_is_safe_across_threads(server, threads):
    inside = []

    @Lock("a")
    def work(number, *, factor=2):
        """Its own words."""
        inside.append(number)
        time.sleep(0.002)
        assert inside == [number]
        return inside.pop() * factor

    assert list(threads.map(work, range(40))) == list(range(0, 80, 2))
    assert (work.__doc__, str(inspect.signature(work))) == ("Its own words.", "(number, *, factor=2)")


def test_a_function_whose_body_runs_later_cannot_be_decorated():
    async def coroutine():
        pass

    def generator():
        yield

    for function in (coroutine, generator):
        with pytest.raises(ConfigurationError, match="use a with block"):
            Lock("a")(function)


@pytest.mark.parametrize("lock", [Lock("a"), Semaphore("a", 2)])
def test_acquiring_twice_is_an_error_and_not_a_deadlock(server, lock):
    with lock:
        with pytest.raises(LockableError, match="already holds"):
            lock.acquire()
        assert lock.owned()


def test_waiting_for_ever_on_ones_own_lock_is_an_error(server, forks):
    with Lock("a") as outer:
        held = server.our_keys()
        with pytest.raises(LockableError, match="already holds the lock 'a'"):
            pass_through(Lock("a"))
        assert outer.owned() and server.our_keys() == held
        assert pass_through(Lock("b")) and pass_through(Lock("a", redis=f"redis://127.0.0.1:{server.port}/5"))
        child = forks.start(pass_through, Lock("a"))
        wait_for_waiters(server, 1)
    child.join(30)
    assert child.exitcode == 0
    with Semaphore("a", 2), Semaphore("a", 2), pytest.raises(LockableError, match="already holds"):
        Semaphore("a", 2).acquire()


def test_a_lock_above_a_tasks_decorator_is_refused_and_leaves_the_app_lazy():
    app = Celery(set_as_current=False)
    for task in (app.task(shared=False)(pass_through), Celery().task(shared=False, lazy=False)(pass_through)):
        with pytest.raises(ConfigurationError, match="below the task's decorator"):
            Lock("a")(task)
    assert not app.finalized and not app.configured


def test_a_holder_that_overran_logs_it_even_if_redis_is_gone(server, caplog):
    lock = Lock("a", lease=0.1, renew=False)
    lock.acquire()
    wait_for(lambda: not server.our_keys())
    server.kill()
    with pytest.raises(RedisUnavailable):
        lock.release()
    assert "Lost the lease on lock 'a'" in caplog.text


@pytest.mark.parametrize("attribute", ["name", "limit"])
def test_a_locks_identity_cannot_be_changed(attribute):
    with pytest.raises(AttributeError):
        setattr(Lock("a"), attribute, 2)


def test_a_lock_that_was_left_to_expire_can_be_taken_again(server):
    lock = Lock("a", lease=0.1, renew=False)
    lock.acquire()
    wait_for(lambda: not server.our_keys())
    assert lock.acquire(blocking=False)


def test_locks_that_are_left_to_expire_do_not_pile_up_in_memory(server, threads, monkeypatch):
    def throttle():
        for name in range(20):
            Lock(name, lease=0.1, renew=False).acquire()
            if name == 14:
                wait_for(lambda: not server.our_keys())
        return len(holdings.of_this_thread())

    monkeypatch.setattr(holdings, "_PRUNE_EVERY", 16)
    assert threads.submit(throttle).result(30) <= 5


def test_a_long_hold_is_logged(server, caplog):
    app = Celery()
    app.conf.lockable_long_hold_warning = 0.1
    with Lock("a"):
        wait_for(lambda: "The lock 'a' has been held for over 0.1 s" in caplog.text)


def test_holder_and_waiter_outlive_dropped_connections(server, threads):
    with Lock("a"):
        waiter = threads.submit(pass_through, Lock("a"))
        wait_for(lambda: server.redis.info("clients")["blocked_clients"] == 1)
        server.drop_connections()
        server.redis.script_flush()
        wait_for(lambda: server.redis.info("clients")["blocked_clients"] == 1)
    assert waiter.result(5)


def test_an_acquire_that_is_sent_twice_takes_one_place(server, monkeypatch):
    semaphore, ask = Semaphore("a", 2), Link.ask

    def twice(*args, **kwargs):
        ask(*args, **kwargs)
        return ask(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Link, "ask", twice)
        semaphore.acquire()
    assert len(deadlines(server, "leases", "semaphore:a")) == 1
    semaphore.release()
    assert not server.our_keys()


def test_a_stopped_redis_is_an_error_for_waiters_and_newcomers(server, threads):
    holder = Lock("a")
    holder.acquire()
    waiter = threads.submit(pass_through, Lock("a"))
    wait_for_waiters(server, 1)
    server.kill()
    for call in (lambda: waiter.result(30), Lock("a").acquire, holder.release):
        with pytest.raises(RedisUnavailable):
            call()


def test_a_lock_made_before_celery_is_configured_takes_the_apps_settings(redis_server):
    lock = Lock("a")
    app = Celery(broker=redis_server.url)
    app.conf.update(lockable_key_prefix="shop", lockable_lease=7, lockable_enabled=False)
    with lock:
        assert 0 < redis_server.redis.pttl("shop:v1:{lock:a}:leases") <= 7000


def test_a_locks_own_redis_wins_over_the_global_one(server, tmp_path):
    other = RedisServer(tmp_path)
    try:
        with Lock("a", redis=other.redis):
            assert other.our_keys()
            assert not server.our_keys()
    finally:
        other.teardown()


def test_with_no_redis_the_error_says_what_to_set():
    with pytest.raises(ConfigurationError, match="set_redis"):
        Lock("a").acquire()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Lock(""), "name of a lock"),
        (lambda: Lock(None), "name of a lock"),
        (lambda: Lock("x" * 2000), "2,000 characters"),
        (lambda: Lock("a", lease=0), "lease"),
        (lambda: Lock("a", timeout=-2), "timeout"),
        (lambda: Lock("a", renew="maybe"), "renew"),
        (lambda: Semaphore("a", 0), "limit"),
        (lambda: Semaphore("a", 1.5), "limit"),
        (lambda: Lock("a").acquire(5), "blocking"),
        (lambda: Lock("a").acquire(blocking=False, timeout=1), "takes no timeout"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ConfigurationError, match=cause):
        call()
