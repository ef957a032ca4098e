"""The caller's side, against a real Redis and no worker."""

import json
import multiprocessing
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import reduce

import pytest
from celery import Celery, shared_task, signals
from kombu.exceptions import EncodeError, OperationalError

import celery_lockable
from celery_lockable import (
    ConfigurationError,
    LaneFull,
    Lock,
    LockableTask,
    RedisUnavailable,
    TaskLocked,
    operations,
    runtime,
    send_task,
)
from tests.support.processes import free_port
from tests.support.site import LEASE, Site
from tests.support.waiting import wait_for

DEEP = reduce(lambda inner, _: [inner], range(100_000), [])


def nothing(a=0, b=0): ...


@pytest.fixture
def site(redis_server, tmp_path):
    site = Site(tmp_path, broker_url=redis_server.url, result_backend=redis_server.url)
    site.app.set_current()
    yield site
    site.teardown()


@pytest.fixture
def define(site):
    def define(function=nothing, **options):
        return site.app.task(**{"name": "t", "base": LockableTask, "shared": False} | options)(function)

    return define


@pytest.fixture
def published(redis_server):
    return lambda: redis_server.redis.llen("celery")


def test_a_duplicate_gets_the_holders_result_and_does_not_lengthen_the_period(define, published):
    task = define()
    first = task.apply_async((1,), lock=10)
    ttl = task.lock_ttl(1)
    second = task.apply_async((1,), lock=1000)
    assert (first.duplicate, second.duplicate, second.id) == (False, True, first.id)
    assert 0 < task.lock_ttl(1) <= ttl <= 10
    assert not task.apply_async((2,), lock=10).duplicate
    assert published() == 2


@pytest.mark.parametrize(
    ("on_class", "on_call", "ignored"),
    [(True, {}, True), (False, {"ignore_result": True}, True), (True, {"ignore_result": False}, False)],
)
def test_a_duplicate_does_not_wait_for_a_result_that_its_holder_ignores(define, on_class, on_call, ignored):
    holder = define(lock_period=10, lock_key="k", ignore_result=on_class).apply_async(**on_call)
    duplicate = define(name="other", lock_period=10, lock_key="k").delay()
    assert duplicate.duplicate and duplicate.ignored == holder.ignored == ignored
    if ignored:
        assert duplicate.get(timeout=5) is None


@pytest.mark.parametrize("period", [100, 100.0, " 100 ", timedelta(seconds=100)])
def test_a_period_may_be_written_in_any_usual_way(define, period):
    task = define()
    task.apply_async(lock=period)
    assert 90 < task.lock_ttl() <= 100


@pytest.mark.parametrize("period", [50, lambda task, a=0, b=0: a * 10])
def test_the_classs_period_always_locks_and_wins(define, period):
    task = define(lock_period=period)
    task.apply_async((5,), lock=1000)
    assert task.delay(5).duplicate and 40 < task.lock_ttl(5) <= 50


def test_bypass_unlock_and_asking(define, published):
    task = define(lock_until="Finished ")
    assert (task.is_locked(), task.lock_ttl(), task.unlock()) == (False, None, False)
    task.delay()
    assert task.is_locked() and not task.apply_async(lock_bypass=True).duplicate
    assert task.unlock() and not task.delay().duplicate
    assert published() == 3


def test_the_wait_in_the_broker_follows_the_countdown_and_the_expiry(define):
    task = define(lock_until="started")
    task.apply_async((1,), countdown=1000)
    task.apply_async((2,), expires=100)
    assert 4500 < task.lock_ttl(1) <= 4600 and 90 < task.lock_ttl(2) <= 100


def test_tasks_and_signatures_can_share_a_key(site, define):
    first = define(lock_key="user:{a}").s(7).set(lock=10).delay()
    assert define(name="other").apply_async(lock=10, lock_key="user:7").id == first.id
    assert send_task(site.app, "elsewhere", lock=10, lock_key="user:7").id == first.id
    with pytest.raises(ConfigurationError, match="pass lock_key"):
        send_task(site.app, "elsewhere", lock=10)


def test_on_locked_hears_of_the_conflict_and_its_exception_reaches_the_caller(define):
    heard, signalled = [], []
    task = define(lock_period=10, on_locked=lambda task, conflict: heard.append(conflict))
    first = task.delay(1, b=2)

    def receiver(sender, conflict, **_):
        signalled.append((sender, conflict))

    celery_lockable.signals.call_rejected.connect(receiver)
    task.delay(1, b=2)
    (conflict,) = heard
    assert (conflict.task_id, conflict.args, conflict.kwargs) == (first.id, (1,), {"b": 2})
    assert conflict.key.startswith("t:") and 0 < conflict.ttl <= 10 and signalled == [("t", conflict)]
    with pytest.raises(ZeroDivisionError):
        task.apply_async((1, 2), on_locked=lambda conflict: 1 / 0)
    with pytest.raises(TaskLocked, match=first.id):
        task.apply_async((1, 2), on_locked="raise")


def test_a_rejected_calls_own_id_fails_at_once_but_the_holders_is_untouched(site, define):
    task = define(lock_period=10)
    first = task.apply_async(task_id="first")
    assert task.apply_async(task_id="second").id == task.apply_async(task_id="first").id == "first"
    with pytest.raises(TaskLocked):
        site.app.AsyncResult("second").get(5)
    assert first.state == "PENDING"


def test_of_racing_processes_and_threads_exactly_one_publishes(define, published):
    task, context = define(lock_until="finished", ignore_result=True), multiprocessing.get_context("fork")
    task.delay("before the fork")
    barrier = context.Barrier(8)

    def race():
        with ThreadPoolExecutor(2) as threads:
            for number in range(30):
                barrier.wait()
                list(threads.map(task.delay, [number] * 2))

    racers = [context.Process(target=race) for _ in range(8)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 8 and published() == 31


@pytest.mark.parametrize("options", [{"lock": 10}, {"lock_until": "finished", "concurrency_key": "lane"}])
def test_a_failed_publish_raises_its_own_error_and_leaves_nothing(site, define, redis_server, options):
    task = define(lock_args=())
    with pytest.raises(EncodeError):
        task.apply_async((object(),), **options)
    dead = site.app.connection_for_write(f"redis://127.0.0.1:{free_port()}", transport_options={"max_retries": 0})
    with pytest.raises(OperationalError):
        task.apply_async(connection=dead, retry=False, **options)
    assert redis_server.our_keys() == []


def test_a_call_keeps_its_lock_through_a_publish_that_outlasts_a_lease(site, define, redis_server, caplog):
    site.configure(lockable_lease=LEASE)
    task, store = define(lock_until="finished"), runtime.store_for(site.app)

    def stall(**_):
        time.sleep(LEASE + 0.5)

    signals.before_task_publish.connect(stall)
    result = task.delay()
    signals.before_task_publish.disconnect(stall)
    assert task.delay().duplicate
    (leases,) = [key for key in redis_server.our_keys() if key.endswith(":leases")]
    ((ticket, deadline),) = redis_server.redis.zrange(leases, 0, -1, withscores=True)
    keys = (leases, leases.replace(":leases", ":records"))
    assert redis_server.redis.exists(keys[1]) and not store.server.run("lease/renew", keys, ticket, 1, 1)
    assert redis_server.redis.zscore(leases, ticket) == deadline, "a late renewal shortened the claim"
    assert operations.cancel(site.app, result.id) and "Lost the lease" not in caplog.text


def test_a_duplicate_of_a_call_whose_publish_then_fails_hears_of_it(define):
    task, duplicates = define(lock_until="finished", lock_args=()), []

    def call_meanwhile(**_):
        duplicates.append(task.delay())

    signals.before_task_publish.connect(call_meanwhile)
    with pytest.raises(EncodeError):
        task.delay(object())
    signals.before_task_publish.disconnect(call_meanwhile)
    assert duplicates[0].duplicate and duplicates[0].state == "FAILURE"


@pytest.mark.parametrize(
    ("on_class", "on_call", "message"),
    [
        ({}, {"lock": -1}, "lock must be seconds"),
        ({}, {"lock": 10**5000}, "lock must be seconds"),
        ({}, {"concurrency_key": 10**5000}, "concurrency_key"),
        ({}, {"concurrency_key": DEEP}, "concurrency_key must be"),
        ({}, {"lock": 5, "lock_bypass": DEEP}, "lock_bypass must be"),
        ({}, {"lock": 5, "on_locked": DEEP}, "on_locked must be"),
        ({}, {"lock": 5, "args": (DEEP,)}, "the argument 'a' cannot be part of a lock key"),
        ({"concurrency_key": "{a}"}, {"args": (10**5000,)}, "concurrency_key"),
        ({}, {"lock": True}, "lock must be seconds"),
        ({}, {"lock": float("nan")}, "lock must be seconds"),
        ({}, {"lock_until": "done"}, "lock_until must be 'period' or"),
        ({}, {"lock_period": 5}, "on a call, pass lock="),
        ({}, {"lock_untill": "started"}, "not a call option"),
        ({}, {"lock": 5, "lock_key": ""}, "lock_key must be a non-empty"),
        ({}, {"lock": 5, "lock_key": "k" * 2000}, "the most is 1,024"),
        ({}, {"lock": 5, "on_locked": "ignore"}, "on_locked must be"),
        ({}, {"lock": 5, "args": ({1, 2},)}, "the argument 'a' cannot be part of a lock key"),
        ({}, {"lock": 5, "concurrency_key": "k", "concurrency_limit": 0}, "concurrency_limit must be"),
        ({}, {"concurrency_key": "k", "concurrency_limit": 1.5}, "concurrency_limit must be"),
        ({}, {"concurrency_limit": 2}, "needs a concurrency_key"),
        ({}, {"concurrency_key": ["k"]}, "concurrency_key must be"),
        ({}, {"concurency_key": "k"}, "not a call option"),
        ({}, {"lock_key": "k"}, "lock_key alone takes no lock"),
        ({}, {"lock": 5, "lock_key": "user:{a}"}, "is the key itself"),
        ({"concurency_key": "k"}, {}, "did you mean concurrency_key"),
        ({"lock": 10}, {}, "set lock_period"),
        ({"lock_periode": 10}, {}, "did you mean lock_period"),
        ({"lock_args": ("c",)}, {}, "lock_args names 'c'"),
        ({"lock_key": "{c}"}, {}, "lock_key names 'c'"),
        ({"concurrency_key": "{}"}, {}, "must name a parameter"),
        ({"concurrency_key": lambda task: None}, {}, "concurrency_key must be"),
    ],
)
def test_bad_input_names_its_cause_and_nothing_is_locked_or_sent(define, redis_server, on_class, on_call, message):
    with pytest.raises(ConfigurationError, match=message):
        define(**on_class).apply_async(**on_call)
    assert redis_server.redis.keys() == []


def test_a_silent_redis_gives_an_error_and_never_a_duplicate(site, define, published):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        site.configure(lockable_redis=f"redis://127.0.0.1:{silent.getsockname()[1]}?socket_timeout=0.2")
        task = define()
        for options in ({"lock": 10}, {"concurrency_key": "lane"}):
            with pytest.raises(RedisUnavailable):
                task.apply_async(**options)
        assert published() == 0


@pytest.mark.parametrize(
    ("options", "trips"),
    [
        ({}, 0),
        ({"lock": 0}, 0),
        ({"lock": None, "lock_key": "k"}, 0),
        ({"lock": 1.9}, 2),
        ({"lock": 10}, 3),
        ({"lock_until": "finished"}, 3),
    ],
)
def test_a_call_takes_one_round_trip_or_two_if_its_lock_outlasts_a_lease(define, round_trips, options, trips):
    task = define()
    task.apply_async(("loads the scripts",), **options)
    round_trips.clear()
    task.apply_async(**options)
    task.apply_async(**options)
    assert len(round_trips) == trips  # for an accepted call and its duplicate


def test_arguments_never_reach_keys_or_logs(define, redis_server, caplog):
    caplog.set_level("DEBUG", "celery_lockable")
    task = define(lock_period=10)
    task.delay("secret"), task.delay("secret")
    assert "Rejected a call of t" in caplog.text
    assert "secret" not in caplog.text + str(redis_server.our_keys())


def test_the_limit_may_follow_the_arguments_and_the_newest_holds(site, define):
    task = define(concurrency_key="builds", concurrency_limit=lambda task, a=0, b=0: a)
    for limit, admitted in [(2, 1), (2, 2), (2, 2), (4, 4), (1, 4)]:
        task.delay(limit)
        assert operations.lane(site.app, "builds").admitted == admitted


def test_a_full_lane_refuses_the_call_and_keeps_the_others(site, define):
    site.configure(lockable_lane_max_length="3")
    task = define(concurrency_key="lane", lock_until="finished")
    for number in range(4):
        task.delay(number)
    with pytest.raises(LaneFull, match="lockable_lane_max_length"):
        task.delay(4)
    assert not task.is_locked(4)
    assert operations.lane(site.app, "lane").waiting == 3


def test_the_line_for_run_limits_has_the_same_bound_as_a_lane(site, define):
    site.configure(lockable_lane_max_length=2)
    task = define(run_limits=[Lock("a")])
    with Lock("a"):
        task.delay(), task.delay()
        with pytest.raises(LaneFull, match=r"run limits of .* has 2 waiting calls"):
            task.delay()


@pytest.mark.parametrize("options", [{}, {"countdown": 60}])
def test_a_call_too_large_for_a_lane_is_refused_and_leaves_nothing(site, define, redis_server, options):
    site.configure(lockable_lane_max_message_bytes="1000")
    task = define(concurrency_key="lane", lock_until="finished")
    with pytest.raises(ConfigurationError, match=r"'lane'.* lockable_lane_max_message_bytes"):
        task.apply_async(("x" * 1000,), **options)
    assert redis_server.our_keys() == [] and not redis_server.redis.exists("celery")
    task.apply_async(("x" * 1000,), compression="zlib", **options)
    assert redis_server.redis.llen("celery") == 1


def test_a_disabled_package_makes_plain_tasks_and_needs_no_redis(site, define, published):
    site.configure(lockable_enabled="false", lockable_redis=f"redis://127.0.0.1:{free_port()}")
    task = define(lock_period=10, concurrency_key="lane")
    assert not task.delay().duplicate and not task.apply_async(lock=5).duplicate and not task.is_locked()
    assert published() == 2


def test_eager_calls_lock_as_usual_but_apply_and_direct_calls_do_not(site, define, redis_server):
    site.configure(task_always_eager=True)
    seen = []

    def body(self, a=0):
        seen.append((self.is_locked(a), celery_lockable.current_lease() is not None))
        if a == "retry" and not self.request.retries:
            raise self.retry()
        return self.delay(a).duplicate if a == "nested" else 1 / 0 if a == "fail" else a

    task = define(body, bind=True, lock_until="finished")
    assert task.delay("nested").get() is True
    assert task.delay("fail").failed() and task.delay("retry").get() == "retry"
    assert seen == [(True, True)] * 4 and redis_server.our_keys() == []
    task.apply(), task()
    assert seen[4:] == [(False, False)] * 2
    assert [task.apply_async(lock=10, lock_until="period").duplicate for _ in range(2)] == [False, True]


def test_it_works_as_task_cls_and_through_shared_task(redis_server):
    app = Celery(broker=redis_server.url, task_cls=LockableTask)

    @shared_task(name="shared_for_one_test", lock_period=10, base=LockableTask)
    def shared(): ...

    @app.task(name="by_default", shared=False)
    def by_default(): ...

    assert [shared.delay().duplicate for _ in range(2)] == [False, True]
    assert [by_default.apply_async(lock=10).duplicate for _ in range(2)] == [False, True]


def sent_header(redis_server):
    header = json.loads(json.loads(redis_server.redis.lindex("celery", 0))["headers"]["lockable"])
    assert 0 <= time.time() + 0.001 - header.pop("at") < 60  # the first release ignores a field that it does not know
    return header


def test_a_task_locks_header_and_keys_are_still_those_of_the_first_release(define, redis_server):
    define().apply_async(task_id="id", lock=10, lock_key="key")
    header = sent_header(redis_server)
    lock = {"key": "key", "mode": "period", "period": 10, "ticket": header["lock"]["ticket"], "admitted": True}
    assert header == {"v": 1, "task": "t", "id": "id", "retries": 0, "lock": lock}
    keys = ["lockable:v1:call:id", "lockable:v1:{task:key}:leases", "lockable:v1:{task:key}:records"]
    wait_for(lambda: redis_server.our_keys() == keys)


def test_a_scheduled_calls_header_never_changes(define, redis_server):
    define().apply_async(task_id="id", concurrency_key="lane")
    header = sent_header(redis_server)
    assert {name: type(value) for name, value in header.pop("call").items()} == dict.fromkeys(
        ["id", "ticket", "broker"], str
    )
    assert header == {"v": 3, "task": "t", "id": "id", "retries": 0, "lane": {"key": "lane", "limit": 1}}


def test_a_stored_calls_lock_shows_a_time_that_one_could_wait_for(site, define):
    site.configure(lockable_queued_period=50)
    task = define(concurrency_key="lane", lock_until="finished")
    task.delay()
    assert [task.lock_ttl(), *(lock.ttl for lock in operations.list_locks(site.app))] == [50, 50]
