"""What holds for a call while it waits in Redis: its limits' values, its expiry, its age and its lock."""

import contextlib
import sys
import time

import pytest
from celery import group

from celery_lockable import Lock, TooManyDeliveries, operations, send_task
from tests.support.site import LEASE
from tests.support.tasks import make_app
from tests.support.waiting import stays, wait_for
from tests.support.watched_tasks import watched


@pytest.fixture
def site(celery_setup):
    return watched(celery_setup)


def states(results):
    wait_for(lambda: all(result.ready() for result in results))
    return [result.state for result in results]


def test_calls_that_wait_for_a_slow_rate_hold_no_permit_and_follow_its_new_value_at_once(site):
    task, history = site.tasks["limited"], site.history
    site.start_worker(concurrency=4)
    slow = [task.delay(["semaphore all 2", f"rate {tenant} 1/h"], tenant) for tenant in "abcdef" for _ in range(3)]
    history.ended(count=6)
    for _ in range(10):
        task.delay(["semaphore all 2", "rate fast 1000/s"], "fast", hold="end")
    history.started("fast", 2)  # so both permits are free for it
    history.release("end")
    history.ended("fast", count=10)
    assert len(history.runs()) == 16

    assert task.delay(["semaphore all 2", "rate a 10/s"], "a").get(30) == "a"
    assert states(slow[:3]) == ["SUCCESS"] * 3 and len(history.runs()) == 19


def test_a_call_that_always_backs_off_lets_others_go_first_after_three_times(site):
    task, history = site.tasks["limited"], site.history
    always = {"back_off": [[0.05]] * 100}
    doomed = task.delay(["rate api 5/s"], "doomed", **always)
    healthy = [task.delay(["rate api 5/s"], number) for number in range(5)]
    site.start_worker(concurrency=1, lockable_max_deliveries=6)
    assert [result.get(30) for result in healthy] == list(range(5))
    with pytest.raises(TooManyDeliveries):
        doomed.get(30)
    assert history.labels() == [*["doomed"] * 4, *range(5), *["doomed"] * 2]


def test_a_pause_holds_a_retry(site):
    task, history = site.tasks["laned"], site.history
    site.start_worker()
    ways = ("retry", "retry_now")
    results = [task.delay(how, hold="end", then=[how]) for how in ways] + [task.delay(how, "next") for how in ways]
    for how in ways:
        history.started(how)
    for lane in ways:
        operations.pause(site.app, lane=lane)
    history.release("end")
    history.ended(count=2)
    stays(lambda: len(history.runs()) == 2, 1.5)
    for lane in ways:
        operations.resume(site.app, lane=lane)
    assert states(results) == ["SUCCESS"] * 4
    assert [history.labels(key=lane) for lane in ways] == [[how, how, "next"] for how in ways]


def test_a_call_expires_where_it_waits_and_frees_its_lock(site):
    tasks = site.tasks
    site.start_worker(concurrency=1)
    tasks["laned"].delay("stalled", hold="end")
    site.history.started("stalled")
    in_a_lane = tasks["finished"].si("k").set(concurrency_key="stalled")
    behind_a_lock = tasks["limited_once"].si(["lock a"], "k")
    with Lock("a"):
        results = [call.apply_async(expires=1) for call in (in_a_lane, behind_a_lock)]
        assert states(results) == ["REVOKED"] * 2
        assert not in_a_lane.delay().duplicate and not behind_a_lock.delay().duplicate
    assert site.history.labels() == ["stalled"]


def test_the_newer_workflow_wins_whatever_its_groups_id(site):
    task, history = site.tasks["newest_waiting"], site.history
    site.start_worker()
    old = (task.si("app", "old build", hold="build") | task.si("app", "old release"))()
    history.started("old build")
    new = (task.si("app", "new build") | task.si("app", "new release"))()
    history.release("build")
    assert states([old, new]) == ["REVOKED", "SUCCESS"]
    assert history.labels() == ["old build", "new build", "new release"]

    operations.pause(site.app, lane="app")
    older = task.delay("app", "older")
    members = group(task.si("app", number) for number in range(2)).apply_async(task_id="1")
    operations.resume(site.app, lane="app")
    assert members.id == "1" and states([older, *members]) == ["REVOKED", "SUCCESS", "SUCCESS"]


@contextlib.contextmanager
def clock_ahead(seconds):
    real = time.time
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("celery_lockable") and getattr(module, "time", None) is real:
                patch.setattr(module, "time", lambda: real() + seconds)
        patch.setattr(time, "time", lambda: real() + seconds)
        yield


def test_the_order_of_calls_does_not_come_from_their_callers_clocks(site):
    def send_all(label):
        return [
            tasks["newest_waiting"].delay("app", label),
            tasks["newest_waiting"].apply_async(("both", label), debounce_period=0.2, debounce_key=label),
            (tasks["newest_waiting"].si("chain", label) | tasks["newest_waiting"].si("chain", label))(),
        ]

    tasks, history = site.tasks, site.history
    lanes = ("app", "both", "chain")
    for lane in lanes:
        operations.pause(site.app, lane=lane)
    with clock_ahead(30):
        first = send_all("first")
        holder = tasks["joining"].delay("joined", "holder", hold="end")
    with clock_ahead(-30):
        last = send_all("last")
    joined = []
    for number in range(20):
        with clock_ahead(30 if number % 2 else -30):
            joined.append(tasks["joining"].apply_async(("joined", number), task_id=f"joined {number}"))
    site.start_worker()
    assert states(first) == ["REVOKED"] * 3
    for lane in lanes:
        operations.resume(site.app, lane=lane)
    assert states(last) == ["SUCCESS"] * 3
    history.release("end")
    assert [result.get(30) for result in (holder, *joined)] == ["holder"] * 21
    assert history.labels(key="joined") == ["holder"]


def test_a_lock_lasts_while_redis_has_its_call_and_is_freed_however_that_leaves(site):
    def send(key, task="finished", **options):
        return tasks[task].apply_async((key,), concurrency_key=key, **options)

    site.configure(lockable_queued_period=1)
    app, tasks = site.app, site.tasks
    site.wait_until_listening(site.start_worker())
    keys = ("run", "cancelled", "purged", "revoked", "revoked from afar", "replaced", "sent plainly", "delayed")
    for key in (*keys, "unkeyable"):
        operations.pause(app, lane=key)
    calls = {key: send(key) for key in keys[:-2]}
    calls["sent plainly"] = app.send_task("finished", ("sent plainly",), concurrency_key="sent plainly")
    calls["delayed"] = send("delayed", countdown=0.1)
    # Only the worker has the code for this call's run limits, and that code raises.
    options = {"lock_until": "finished", "lock_key": "k", "concurrency_key": "unkeyable"}
    unkeyable = send_task(
        make_app(site.worker_cluster.site.config, site.directory), "limited", (["no such limit"],), **options
    )
    wait_for(lambda: all(operations.explain(app, call.id) for call in calls.values()))
    time.sleep(LEASE + 0.5)
    assert {key: send(key).id for key in keys} == {key: call.id for key, call in calls.items()}

    assert operations.cancel(app, calls["cancelled"].id) and operations.purge(app, "purged") == 1
    calls["revoked"].revoke()
    app.control.broadcast("revoke", arguments={"task_id": calls["revoked from afar"].id})
    tasks["newest_waiting"].delay("replaced", "newer")
    states([calls["revoked from afar"]])
    for key in (*keys, "unkeyable"):
        operations.resume(app, lane=key)
    assert states([*calls.values(), unkeyable]) == ["SUCCESS", *["REVOKED"] * 5, "SUCCESS", "SUCCESS", "FAILURE"]
    site.no_keys_left(but_for_cancels=True)


def test_a_lock_whose_call_redis_never_got_is_free_within_a_lease(site):
    program = """if True:
        import os
        from celery_lockable.scheduler import Scheduler
        from tests.support.worker_app import app
        Scheduler.add = lambda *args: os.kill(os.getpid(), 9)
        app.tasks["finished"].apply_async(concurrency_key="lane")
    """
    assert site.spawn("caller", "-c", program).wait() == -9
    wait_for(lambda: not site.tasks["finished"].apply_async(concurrency_key="lane").duplicate, 5 * LEASE)


def test_a_lock_whose_call_redis_has_lost_keeps_no_call_out_after_the_queued_period(site):
    """On a Cluster, a failover can lose the scheduler's last writes and keep the lock."""
    site.configure(lockable_queued_period=1)
    task, server = site.tasks["finished"], site.redis.redis
    operations.pause(site.app, lane="lane")
    for key in ("by a caller", "in one step", "by a worker"):
        task.apply_async((key,), concurrency_key="lane")
    server.delete(*server.keys("*{scheduler}*"))
    time.sleep(1.1)
    results = [task.apply_async(("by a caller",), concurrency_key="lane")]
    results += [task.apply_async(("in one step",), ignore_result=True)]
    assert [result.duplicate for result in results] == [False, False]
    site.start_worker()
    assert site.app.send_task("finished", ("by a worker",)).get(30) == "by a worker"
