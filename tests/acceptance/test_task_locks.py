"""The life of a task lock, in each mode."""

import time

import pytest

from celery_lockable import send_task
from tests.support.history import most_at_once
from tests.support.matrix import each_transport
from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for


def test_calls_within_the_period_run_once_and_share_the_result(celery_setup):
    task = celery_setup.tasks["job"]
    celery_setup.start_worker()
    first = task.apply_async(("k", "first"), lock=600)
    assert first.get(30) == "first"
    others = [task.apply_async(("k", "later"), lock=600) for _ in range(100)]
    assert {(other.id, other.duplicate) for other in others} == {(first.id, True)}
    assert others[0].get(30) == "first"
    assert task.unlock("k")
    for label in ("next", "after its period"):
        assert task.apply_async(("k", label), lock=1).get(30) == label
        wait_for(lambda: not task.is_locked("k"))
    assert celery_setup.history.labels() == ["first", "next", "after its period"]
    celery_setup.no_keys_left()


def test_a_lock_holds_while_its_call_waits_longer_than_a_lease_with_no_worker(celery_setup):
    task = celery_setup.tasks["finished"]
    first = task.delay(hold="end")
    stays(lambda: task.delay().duplicate, LEASE * 1.3)
    worker = celery_setup.start_worker(wait=False)
    wait_for(lambda: not task.delay().duplicate or celery_setup.history.runs())
    celery_setup.start_worker()  # a new worker leaves live locks alone
    assert task.delay().id == first.id
    celery_setup.history.release("end")
    first.get(30)
    assert [run.host for run in celery_setup.history.runs()] == [worker.name]


def test_a_started_lock_is_freed_as_the_body_starts_and_not_while_it_waits_for_the_pool(celery_setup):
    tasks, history = celery_setup.tasks, celery_setup.history
    for pool in ("prefork", "threads"):
        worker = celery_setup.start_worker(pool=pool, concurrency=1)
        tasks["plain"].delay(f"blocker {pool}", hold=f"pool {pool}")
        first = tasks["job"].apply_async((pool,), {"hold": pool}, lock_until="started")
        worker.wait_for_log(f"[{first.id}] received")
        stays(lambda pool=pool: tasks["job"].is_locked(pool), 0.5)
        history.release(f"pool {pool}")
        history.started(pool)
        assert not tasks["job"].is_locked(pool)
        worker.kill()


def test_a_countdown_lengthens_the_wait(celery_setup):
    task = celery_setup.tasks["finished"]
    first = task.apply_async(lock=0.5, countdown=5)
    stays(lambda: task.delay().duplicate, 1)
    celery_setup.start_worker()
    first.get(30)
    assert not task.is_locked()


def test_an_admitted_call_runs_even_if_its_lock_lapsed_and_finished_runs_never_overlap(celery_setup):
    task, history = celery_setup.tasks["job"], celery_setup.history
    for mode in ("period", "finished"):
        for number in range(4):
            result = task.apply_async((mode, number), {"seconds": 0.1}, lock=0.05, lock_until=mode)
            assert not result.duplicate
            wait_for(lambda mode=mode: not task.is_locked(mode))
    celery_setup.start_workers(2)
    history.ended(count=8)
    assert sorted(history.labels(key="period")) == sorted(history.labels(key="finished")) == [0, 1, 2, 3]
    assert most_at_once(history.runs(key="finished")) == 1


def test_a_call_that_waits_for_another_run_holds_no_pool_slot(celery_setup):
    tasks, history = celery_setup.tasks, celery_setup.history
    celery_setup.start_worker(worker_prefetch_multiplier=1)
    tasks["finished"].delay("k", "first", hold="end")
    history.started("first")
    for number in range(4):
        assert tasks["finished"].unlock("k")
        result = tasks["finished"].delay("k", number)
        celery_setup.worker.container.wait_for_log(f"[{result.id}] received")
    assert tasks["plain"].delay("other").get(30) == "other"
    assert history.labels(key="k") == ["first"]
    history.release("end")
    history.ended(count=6)
    assert most_at_once(history.runs(key="k")) == 1


@each_transport
def test_a_clean_shutdown_hands_a_waiting_calls_lock_back(celery_setup):
    task = celery_setup.tasks["finished"]
    worker = celery_setup.start_worker(concurrency=1)
    celery_setup.tasks["plain"].delay("blocker", hold="end")
    first = task.delay()
    worker.wait_for_log(f"[{first.id}] received")
    celery_setup.history.started("blocker")
    worker.kill("SIGTERM")
    wait_for(lambda: task.lock_ttl() > 3000)
    celery_setup.history.release("end")
    assert worker.wait() == 0
    assert task.delay().id == first.id
    celery_setup.start_worker()
    first.get(30)
    assert not task.is_locked()


def test_a_late_copy_that_is_handed_back_keeps_the_lock_for_only_a_lease(celery_setup):
    task, redis = celery_setup.tasks["finished"], celery_setup.redis.redis
    celery_setup.tasks["plain"].delay("blocker", hold="end")
    copy = task.delay()
    redis.delete(*celery_setup.redis.our_keys())  # as when another delivery of the call completed long ago
    worker = celery_setup.start_worker(concurrency=1)
    worker.wait_for_log(f"[{copy.id}] received")
    celery_setup.history.started("blocker")
    assert task.is_locked()
    worker.kill("SIGTERM")
    wait_for(lambda: not task.is_locked())
    celery_setup.history.release("end")
    assert worker.wait() == 0


def test_recycled_children_free_their_locks(celery_setup):
    celery_setup.start_worker("--max-tasks-per-child=1")
    for _ in range(4):
        result = celery_setup.tasks["finished"].delay()
        assert not result.duplicate
        result.get(30)
    assert len({run.pid for run in celery_setup.history.runs()}) == 4


def test_a_frozen_worker_reports_its_lost_lease_and_its_task_can_tell(celery_setup):
    task, history = celery_setup.tasks["finished"], celery_setup.history
    worker = celery_setup.start_worker()
    assert task.delay("k", "held", then=["check"]).get(30) == "held"
    result = task.delay(hold="end", then=["check"])
    history.started("k")
    worker.freeze()
    wait_for(lambda: not task.is_locked())
    worker.thaw()
    worker.wait_for_log("Lost the lease on task lock 'finished:")
    history.release("end")
    assert result.get(30) == "lost"
    assert [event["sender"] for event in history.events("signal") if event["signal"] == "lease_lost"] == ["task lock"]


def test_only_a_guarded_task_has_a_lease_and_a_long_hold_is_reported(celery_setup):
    worker = celery_setup.start_worker(lockable_long_hold_warning=0.2)
    celery_setup.tasks["job"].apply_async(("unguarded",), lock=0).get(30)
    assert celery_setup.history.runs()[0].fence is None
    send_task(celery_setup.app, "plain", (), {"hold": "end"}, lock_key="mine", lock_until="finished")
    worker.wait_for_log("The task lock 'mine' of plain[")


@pytest.mark.parametrize("script", ["task.delay()", "os.fork(); task.delay(os.getpid())"])
def test_a_producer_that_exits_at_once_leaves_its_lock_with_the_call(celery_setup, script):
    start = "import os; from tests.support.worker_app import app; task = app.tasks['finished']; task.delay('warm-up')"
    celery_setup.spawn("producer", "-c", f"{start}; {script}; os._exit(0)").wait()
    count = 3 if "fork" in script else 2
    wait_for(lambda: celery_setup.redis.redis.llen("celery") == count)
    time.sleep(LEASE * 1.1)
    assert len(celery_setup.redis.our_keys()) == 3 * count  # the lock's two, and the index of its call


def test_a_producer_killed_before_its_publish_frees_the_lock_within_a_lease(celery_setup):
    script = """if True:
        import os, celery.signals
        from tests.support.worker_app import app
        celery.signals.before_task_publish.connect(lambda **_: os.kill(os.getpid(), 9), weak=False)
        app.tasks["finished"].delay()
    """
    task = celery_setup.tasks["finished"]
    celery_setup.spawn("producer", "-c", script).wait()
    assert 0 < task.lock_ttl() <= LEASE
    celery_setup.no_keys_left()


MIXED = """
import celery.backends.redis
from celery_lockable import LockableTask
from tests.support.worker_app import app

class Other(celery.Task):
    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)

class Watchful(celery.backends.redis.RedisBackend):
    def mark_as_done(self, task_id, result, request, *args):
        locked = app.tasks[request.task].is_locked([])
        super().mark_as_done(task_id, [result, locked], request, *args)

backend = Watchful(app=app, url=app.conf.result_backend)
for name, bases in [("before", (Other, LockableTask)), ("after", (LockableTask, Other))]:
    @app.task(name=name, base=type(name, bases, {}), bind=True, lock_until="finished", backend=backend)
    def body(self, items):
        items.append("changed")
        return self.is_locked([])
"""


def test_with_another_base_in_either_order_the_lock_is_free_before_the_result_is_stored(celery_setup):
    (celery_setup.directory / "mixed.py").write_text(MIXED)
    celery_setup.start_worker(app="mixed")
    for name in ("before", "after"):
        assert celery_setup.app.send_task(name, ([],)).get(30) == [True, False]
