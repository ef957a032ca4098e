"""``lock_until="succeeded"`` on real workers: no second charge, no swallowed resend, and no result that never comes."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from billiard.exceptions import TimeLimitExceeded, WorkerLostError
from celery import Celery, chord
from celery.exceptions import TaskRevokedError
from kombu.exceptions import EncodeError

from celery_lockable import ArgumentsDiffer, ConfigurationError, LockableError, TaskLocked, operations, send_task
from tests.support import succeeded_tasks
from tests.support.history import most_at_once
from tests.support.matrix import each_broker, each_pool_and_broker, repeat
from tests.support.processes import RedisServer
from tests.support.site import LEASE
from tests.support.succeeded_tasks import LARGE
from tests.support.waiting import stays, wait_for

#: For a test in which no worker dies. A stalled machine then costs nobody a lease.
LONG_LEASE = 30


@pytest.fixture
def shop(celery_setup):
    succeeded_tasks.add_to_site(celery_setup.worker_cluster.site)
    return celery_setup


@pytest.fixture
def steady(shop):
    shop.configure(lockable_lease=LONG_LEASE)
    return shop


def redeliver_soon(shop):
    """Make a Redis broker give a dead worker's messages to the next worker that starts."""
    if shop.app.conf.broker_url.startswith("redis"):
        shop.configure(broker_transport_options={"visibility_timeout": 1})


def states_of(shop, key):
    return [holder.state for holder in operations.holders(shop.app, f"charge:{key}")]


def wait_until_only_the_mark_is_left(shop, key):
    wait_for(lambda: states_of(shop, key) == ["succeeded"])


def wait_until_joined(shop, *results):
    for result in results:
        wait_for(lambda: getattr(operations.explain(shop.app, result.id), "state", "") == "joined")  # noqa: B023


def resend_after(failed, error, task, key):
    """Call again the moment that the failure can be seen. That call must run."""
    with pytest.raises(error):
        failed.get(60, interval=0.001)
    again = task.delay(key, label=f"{key} again")
    assert not again.duplicate
    assert again.get(60) == f"{key} again"


@each_pool_and_broker
def test_a_charge_runs_once_however_it_is_sent_and_again_only_after_a_failure(steady, pool):
    charge, app = steady.tasks["charge"], steady.app
    steady.start_worker(pool=pool)
    first = charge.delay("a", label="receipt", hold="end")
    steady.history.started("receipt")
    during = [charge.delay("a"), charge.apply_async(("a",), task_id="own"), app.send_task("charge", ("a",))]
    assert (during[0].id, during[1].id) == (first.id, "own") and during[0].duplicate and during[1].duplicate
    with pytest.raises(ArgumentsDiffer):
        charge.delay("a", 2)
    steady.history.release("end")
    assert first.get(30) == "receipt"
    after = [charge.delay("a"), charge.apply_async(("a",), task_id="later"), app.send_task("charge", ("a",))]
    assert [result.get(30) for result in during + after] == ["receipt"] * 6
    with pytest.raises(ArgumentsDiffer):
        charge.delay("a", 2)
    with pytest.raises(ArgumentsDiffer, match="other arguments"):
        app.send_task("charge", ("a", 2)).get(30)
    assert steady.history.labels() == ["receipt"]

    for number in range(15):
        resend_after(charge.delay(f"k{number}", then=["raise"]), ValueError, charge, f"k{number}")
    for name in ("charge", "charge_quietly"):
        task = steady.tasks[name]
        task.delay(f"{name} hook", then=["raise"], resends=True)
        task.apply_async((f"{name} errback",), {"then": ["raise"]}, link_error=steady.tasks["resend"].s())
        steady.history.ended(f"{name} hook again"), steady.history.ended(f"{name} errback again")


@pytest.mark.slow
@each_broker
def test_a_resend_is_accepted_as_soon_as_a_time_limit_or_a_killed_child_can_be_seen(steady):
    steady.start_worker(concurrency=6, worker_lost_wait=0.1)
    ways = {TimeLimitExceeded: ({"hold": "never"}, {"time_limit": 0.3}), WorkerLostError: ({"then": ["die"]}, {})}

    def fail_and_resend(name, error, number):
        task, key, (script, options) = steady.tasks[name], f"{name} {error.__name__} {number}", ways[error]
        if name == "charge_quietly":  # only its errback can see the failure
            task.apply_async((key,), script, link_error=steady.tasks["resend"].s(), **options)
            resent = wait_for(lambda: [it for it in steady.history.events("resent") if it["resent"] == key], 60)
            assert not resent[0]["duplicate"], key  # after a time limit, Celery calls an errback twice
            steady.history.ended(f"{key} again")
        else:
            resend_after(task.apply_async((key,), script, **options), error, task, key)

    names = ("charge", "charge_laned", "charge_quietly")
    rounds = [(name, error, number) for number in range(2) for name in names for error in ways]
    with ThreadPoolExecutor(6) as callers:
        list(callers.map(fail_and_resend, *zip(*rounds, strict=True)))


@each_broker
def test_a_resend_is_accepted_after_a_cancel_a_revoke_or_an_expiry(steady):
    steady.wait_until_listening(steady.start_worker())
    for name in ("charge", "charge_laned"):
        task = steady.tasks[name]
        for number in range(3):
            cancelled = task.apply_async((key := f"{name} cancel {number}",), countdown=600)
            assert operations.cancel(steady.app, cancelled.id)
            resend_after(cancelled, TaskRevokedError, task, key)

            task.apply_async((key := f"{name} revoke {number}",), countdown=600).revoke()
            assert task.delay(key, label="resent").get(30) == "resent"

        resend_after(task.apply_async((key := f"{name} expiry",), expires=-1), TaskRevokedError, task, key)

        running = task.delay(key := f"{name} terminate", hold="never")
        steady.history.started(key)
        running.revoke(terminate=True)
        resend_after(running, TaskRevokedError, task, key)

        running = task.delay(key := f"{name} too late", hold=key)
        steady.history.started(key)
        running.revoke()  # which does not stop a body
        again = task.delay(key, label="second charge")
        steady.history.release(key)
        assert not again.duplicate and again.get(30) == key
    assert "second charge" not in steady.history.labels()


def test_a_resend_under_the_failed_calls_own_id_gets_its_own_result(steady):
    charge = steady.tasks["charge"]
    steady.start_worker()
    assert isinstance(charge.apply_async(("a",), {"then": ["raise"]}, "order-1").get(30, propagate=False), ValueError)
    again = charge.apply_async(("a",), {"label": "receipt", "hold": "end"}, "order-1")
    assert not again.duplicate and again.state == "PENDING"
    assert charge.apply_async(("a",), task_id="order-1").duplicate
    steady.history.release("end")
    wait_for(again.ready)  # a waiting `get` could read Celery's leftover announcement of the first call's failure
    assert again.get(30) == "receipt"


@pytest.mark.slow
@each_broker
def test_a_redelivery_shares_the_success_of_a_call_that_came_after_it(shop):
    redeliver_soon(shop)
    shop.queues.add("doomed")
    charge = shop.tasks["charge_late"]
    doomed, _ = shop.start_worker("-Q", "doomed"), shop.start_worker()
    lost = [charge.apply_async((key,), {"hold": "never"}, queue="doomed") for key in "ab"]
    shop.history.started("a"), shop.history.started("b")
    doomed.teardown()
    wait_for(lambda: not (charge.is_locked("a") or charge.is_locked("b")))
    assert charge.delay("a", label="receipt").get(30) == "receipt"
    assert charge.delay("b", 2, label="other amount").get(30) == "other amount"
    shop.start_worker("-Q", "doomed")
    assert lost[0].get(60) == "receipt"
    with pytest.raises(ArgumentsDiffer):
        lost[1].get(60)
    assert sorted(shop.history.labels()) == ["a", "b", "other amount", "receipt"]


@pytest.mark.slow
@each_broker
def test_a_kill_between_the_mark_and_the_stored_result_repeats_nothing(shop):
    redeliver_soon(shop)
    shop.configure(lockable_keep_failed=600)
    doomed = shop.start_worker(concurrency=4)
    calls = {"early": ("charge", None), "late": ("charge_late", None), "laned": ("charge_laned", None)}
    calls["large"] = ("charge", "large")
    duplicates, joined = {}, {}
    for key, (name, returns) in calls.items():
        shop.tasks[name].apply_async((key,), {"hold": "end", "returns": returns}, f"slow {key}")
        shop.history.started(key)
        duplicates[key] = shop.tasks[name].delay(key)
    for key, (name, _) in calls.items():
        joined[key] = shop.tasks[name].apply_async((key,), task_id=f"joined {key}", queue="spare")
    shop.queues.add("spare")
    shop.history.release("end")
    wait_for(lambda: len(shop.history.events("storing")) == len(calls))
    doomed.teardown()
    shop.history.release("store")
    wait_until_only_the_mark_is_left(shop, "early")
    shop.start_worker("-Q", "celery,spare")
    for key in ("early", "late", "laned"):
        task = shop.tasks[calls[key][0]]
        assert [each.get(60) for each in (duplicates[key], joined[key], task.delay(key))] == [key] * 3
    for key in ("late", "laned"):  # these two come back, only to store their results
        wait_for(lambda: shop.app.AsyncResult(f"slow {key}").result == key, 60)  # noqa: B023
    for result in (duplicates["large"], joined["large"], shop.tasks["charge"].delay("large")):
        with pytest.raises(LockableError, match="has succeeded under the lock 'charge:large', but has no stored"):
            result.get(60)
    assert sorted(shop.history.labels()) == sorted(calls)
    stays(lambda: "joined large" not in [call.task_id for call in operations.failed(shop.app)], 0.5)


@pytest.mark.slow
def test_a_child_that_is_killed_after_the_mark_is_not_run_again_by_a_resend(steady):
    charge = steady.tasks["charge"]
    steady.start_worker(worker_lost_wait=0.1)
    first = charge.apply_async(("a",), task_id="slow a")
    wait_for(lambda: steady.history.events("storing"))
    os.kill(steady.history.started("a").pid, signal.SIGKILL)
    steady.history.release("store")
    with pytest.raises(WorkerLostError):
        first.get(60)
    assert [charge.delay("a").get(30), charge.apply_async(("a",), task_id="own").get(30)] == ["a", "a"]
    assert steady.history.labels() == ["a"]


@pytest.mark.parametrize("broker", [repeat("rabbitmq")])
def test_it_works_with_results_that_only_the_caller_can_read(steady):
    steady.configure(result_backend="rpc://", lockable_redis=steady.redis.url)
    charge = steady.tasks["charge"]
    steady.start_worker(worker_lost_wait=0.1)
    resend_after(charge.apply_async(("a",), {"hold": "never"}, time_limit=0.3), TimeLimitExceeded, charge, "a")
    resend_after(charge.delay("b", then=["die"]), WorkerLostError, charge, "b")
    with ThreadPoolExecutor(1) as another_caller:
        another_caller.submit(charge.delay, "c", hold="end").result()
    waiting = charge.delay("c")
    steady.history.release("end")
    assert waiting.get(30) == charge.delay("c").get(30) == "c"


@pytest.mark.parametrize("pool", ["prefork", repeat("threads")])
def test_a_duplicate_gets_the_result_that_the_result_backend_refused(steady, pool):
    steady.start_worker(pool=pool)
    for name in ("charge", "charge_late", "charge_laned"):
        task = steady.tasks[name]
        task.apply_async((name,), {"hold": name}, f"refused {name}")
        steady.history.started(name)
        waiting = [task.delay(name), task.apply_async((name,), task_id=f"joined {name}")]
        steady.history.release(name)
        assert [each.get(30) for each in waiting] == [name] * 2 and task.delay(name).get(30) == name
        assert steady.app.AsyncResult(f"refused {name}").state == "PENDING"
    assert len(steady.history.runs()) == 3


@pytest.mark.parametrize("outlasts_a_lease", [False, True])
def test_a_success_is_marked_after_redis_was_away_as_the_body_ended(shop, tmp_path, proxy_to, outlasts_a_lease):
    locks = RedisServer(tmp_path)
    shop.processes.append(locks)
    shop.configure(lockable_redis=locks.url, lockable_lease=LEASE if outlasts_a_lease else LONG_LEASE)
    charge, proxy = shop.tasks["charge"], proxy_to(locks)
    worker = shop.start_worker(lockable_redis=proxy.url)
    first = charge.delay("a", hold="end")
    shop.history.started("a")
    proxy.refuse()
    shop.history.release("end")
    shop.history.ended("a")
    if outlasts_a_lease:
        assert first.get(30) == "a"
        worker.wait_for_log("its worker will mark that when it can")
    else:
        stays(lambda: not first.ready(), 0.5)
    proxy.mend()
    wait_until_only_the_mark_is_left(shop, "a")
    assert [charge.delay("a").get(30), charge.apply_async(("a",), task_id="own").get(30)] == ["a", "a"]
    assert shop.history.labels() == ["a"]


def test_the_period_counts_from_the_accepted_call_across_retries(steady):
    charge, calls = steady.tasks["charge_for"], {"alone": {}, "laned": {"concurrency_key": "lane"}}
    results = [charge.apply_async((key,), {"then": ["retry"] * 2}, lock=600, **calls[key]) for key in calls]
    too_slow = charge.apply_async(("too slow",), {"then": ["retry"] * 2}, lock=0.9)
    accepted_by = time.time()
    steady.start_worker()
    for key, result in zip(calls, results, strict=True):
        steady.history.started(key)
        assert charge.apply_async((key,), lock=600, **calls[key]).id == result.id
        assert result.get(30) == key
        wait_until_only_the_mark_is_left(steady, key)
        most = accepted_by + 600 - time.time()
        assert most - 60 < charge.lock_ttl(key) <= most + 0.01
    assert too_slow.get(30) == "too slow" and not charge.is_locked("too slow")

    assert charge.apply_async(("brief",), lock=1).get(30) == "brief"
    wait_for(lambda: not charge.is_locked("brief"))
    assert charge.apply_async(("brief", 2), {"label": "anew"}, lock=1).get(30) == "anew"
    for key in calls:
        charge.unlock(key)
    wait_for(lambda: not list(operations.list_locks(steady.app)))


def test_a_large_result_is_shared_and_one_that_cannot_be_stored_still_counts_as_a_success(steady):
    charge = steady.tasks["charge"]
    steady.start_worker()
    charge.apply_async(("a",), {"returns": "large"}, "slow a")
    wait_for(lambda: steady.history.events("storing"))
    while_storing = [charge.delay("a"), charge.apply_async(("a",), task_id="own")]
    wait_until_joined(steady, while_storing[1])
    steady.history.release("store")
    assert [each.get(30) for each in (*while_storing, charge.delay("a"))] == [["a", LARGE]] * 3
    sizes = [steady.redis.redis.memory_usage(key) for key in steady.redis.redis.keys("*charge:a*")]
    assert max(size for size in sizes if size) < len(LARGE)  # a key that has just gone has no size

    with pytest.raises(EncodeError):
        charge.delay("b", returns="an object").get(30)
    with pytest.raises(EncodeError):
        charge.delay("b").get(30)
    with pytest.raises(LockableError, match="has succeeded"):
        charge.apply_async(("b",), task_id="own b").get(30)
    with pytest.raises(ConfigurationError, match="cannot replace itself"):
        charge.delay("c", then=["replace"]).get(30)
    assert steady.history.labels() == ["a", "b", "c"]


def test_a_joined_call_does_not_take_a_success_for_a_failure_if_the_holder_ends_as_it_looks(steady):
    charge = steady.tasks["charge"]
    steady.start_worker()
    holder = charge.apply_async(("a",), {"returns": "an object"}, "slow and watched")
    wait_for(lambda: steady.history.events("storing"))
    joined = charge.apply_async(("a",), task_id="own")
    wait_for(lambda: steady.history.events("looked"))
    steady.history.release("store")
    wait_for(lambda: holder.failed() and steady.redis.redis.keys("*charge:a*:done"))  # its worker has let go of it
    steady.history.release("look")
    with pytest.raises(LockableError, match="has succeeded"):
        joined.get(30)


@each_broker
def test_a_duplicate_in_a_workflow_shares_the_result_and_the_workflow_goes_on(steady):
    charge, echo = steady.tasks["charge"], steady.tasks["echo"]
    steady.start_worker(concurrency=3)
    charge.delay("a", hold="end")
    steady.history.started("a")
    flows = [(charge.si("a") | echo.s()).delay(), chord([charge.si(key) for key in "abb"], echo.s()).delay()]
    steady.history.release("end")
    assert [flow.get(30) for flow in flows] == [["a"], [["a", "b", "b"]]]
    assert (echo.si() | charge.si("a") | echo.s()).delay().get(30) == ["a"]
    assert (charge.si("c") | charge.si("c") | echo.s()).delay().get(30) == ["c"]
    with pytest.raises(ArgumentsDiffer):
        (echo.si() | charge.si("a", 2) | echo.s()).delay().get(30)
    assert sorted(steady.history.labels()) == ["a", "b", "c"]


def test_a_joined_call_shares_a_failure_but_never_the_result_of_other_arguments(steady):
    charge = steady.tasks["charge"]
    worker = steady.start_worker()
    charge.delay("a", hold="fail", then=["raise"])
    joined = charge.apply_async(("a",), task_id="own")
    wait_until_joined(steady, joined)
    steady.history.release("fail")
    with pytest.raises(ValueError, match="a"):
        joined.get(30)

    worker.kill("SIGTERM"), worker.wait()
    cancelled = charge.delay("b")
    joined = [charge.apply_async(("b",), task_id=f"own {number}") for number in range(2)]
    assert operations.cancel(steady.app, cancelled.id)
    charge.delay("b", 2, label="other amount", hold="end", then=["raise"])
    steady.start_worker()
    for result in joined:
        with pytest.raises(ArgumentsDiffer):
            result.get(30)
    assert not steady.history.runs("b")


@each_broker
def test_racing_callers_charge_once_beside_a_lane_run_limits_or_a_serial_queue(steady):
    steady.configure(lockable_serial_queues=["ledger"])
    steady.queues.add("ledger")
    steady.start_workers(2, "-Q", "celery,ledger")
    ways = {"charge": {}, "charge_laned": {}, "charge_limited": {}, "charge_late": {"queue": "ledger"}}

    def pay(name, caller):
        """The first run of each key fails, so a caller that sees a failure sends the call again."""
        task, own_id = steady.tasks[name], caller % 2 and not ways[name]
        for attempt in range(10):
            options = ways[name] | ({"task_id": f"{name} {caller} {attempt}"} if own_id else {})
            result = task.apply_async((name,), {"then": ["raise"], "seconds": 0.05}, **options)
            if not isinstance(receipt := result.get(60, propagate=False), ValueError):
                return receipt

    with ThreadPoolExecutor(6) as callers:
        for name in ways:
            assert list(callers.map(pay, [name] * 6, range(6))) == [name] * 6
            assert len(runs := steady.history.runs(name)) == 2 and most_at_once(runs) == 1
    with pytest.raises(TaskLocked):  # no call can join in a serial queue
        steady.app.send_task("charge_late", ("charge_late",), queue="ledger").get(30)


def test_an_operator_sees_a_success_and_can_let_the_next_call_run(steady):
    charge, app = steady.tasks["charge"], steady.app
    steady.start_worker()
    for count, free in enumerate([lambda: charge.unlock("a"), lambda: operations.release(app, "charge:a")], 1):
        first = charge.delay("a", hold=count)
        steady.history.started("a", count)
        assert operations.explain(app, first.id).state == "running"
        steady.history.release(count)
        wait_until_only_the_mark_is_left(steady, "a")
        [lock] = operations.list_locks(app, "charge:*")
        assert (lock.task_id, lock.state, lock.alive) == (first.id, "succeeded", False) and 500 < lock.ttl < 600
        assert operations.explain(app, first.id) is None and not operations.cancel(app, first.id)
        first.revoke(terminate=True)
        assert charge.delay("a").get(30) == "a"
        assert free() and not charge.is_locked("a")

    charge.delay("b", hold="end")
    steady.history.started("b")
    assert charge.unlock("b")
    let_in = charge.delay("b", label="second charge")
    steady.history.release("end")
    assert not let_in.duplicate and let_in.get(30) == "b"
    assert steady.history.labels() == ["a", "a", "b"]


@each_broker
def test_a_caller_without_the_code_charges_once(steady):
    steady.start_worker()
    options = {"lock_until": " Succeeded ", "lock": "600", "lock_key": "charge:b"}
    with Celery(set_as_current=False) as stranger:
        stranger.conf.update(steady.worker_cluster.site.config)
        for key, send in {
            "a": lambda *args: stranger.send_task("charge", args),
            "b": lambda *args: send_task(stranger, "charge_for", args, **options),
            "c": lambda *args: send_task(stranger, "charge", args),
        }.items():
            assert [result.get(30) for result in [send(key) for _ in range(3)]] == [key] * 3
            assert steady.tasks["charge"].delay(key).duplicate
            with pytest.raises(ArgumentsDiffer):
                send(key, 2).get(30)
        with pytest.raises(ConfigurationError, match="needs a period"):
            send_task(stranger, "charge_for", ("d",), lock_until="succeeded").get(30)
        stranger.backend.result_consumer.stop()
    assert steady.history.labels() == ["a", "b", "c"]


def test_an_expired_message_keeps_no_fresh_call_out(steady):
    for key in range(10):
        steady.app.send_task("charge_quietly", (key,), {"label": "expired"}, expires=-1)
        steady.app.send_task("charge_quietly", (key,))
    steady.start_worker(worker_prefetch_multiplier=20)
    steady.history.ended(count=10)
    assert sorted(steady.history.labels()) == list(range(10))


def test_a_worker_refuses_a_period_that_is_longer_than_results_last(steady):
    refusing = steady.start_worker(wait=False, result_expires=599)
    steady.start_worker(result_expires=600)
    assert refusing.wait() != 0 and "raise result_expires, or shorten the period" in refusing.logs()
    charge = steady.tasks["charge_for"]
    for options in ({}, {"concurrency_key": "lane"}):
        with pytest.raises(ConfigurationError, match="result_expires"):
            charge.apply_async(("a",), lock=601, **options).get(30)
    assert charge.apply_async(("a",), lock=600).get(30) == "a"
    assert steady.history.labels() == ["a"]
