"""Only the lock's Redis is down, or has forgotten everything."""

import pytest

from celery_lockable import RedisUnavailable, TaskLocked, runtime
from celery_lockable.scheduler import Scheduler
from celery_lockable.store.scripts import script
from tests.support.history import most_at_once
from tests.support.matrix import each_transport
from tests.support.processes import RedisServer
from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for


@pytest.fixture
def lock_redis(celery_setup, tmp_path):
    server = RedisServer(tmp_path / "locks", "--appendonly", "yes", "--appendfsync", "always")
    celery_setup.configure(lockable_redis=f"{server.url}?socket_timeout=1")
    yield server
    server.teardown()


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_guarded_work_waits_out_an_outage_while_other_tasks_run(celery_setup, lock_redis, pool):
    tasks, history = celery_setup.tasks, celery_setup.history
    waiting = [tasks["finished"].delay(number) for number in range(12)] + [tasks["laned"].delay("lane")]
    lock_redis.kill()
    with pytest.raises(RedisUnavailable):
        tasks["finished"].delay("refused")
    celery_setup.start_worker(pool=pool)
    assert tasks["plain"].delay("other").get(30) == "other"
    assert history.labels() == ["other"]
    lock_redis.start()
    assert [result.get(30) for result in waiting] == [*range(12), "lane"]
    wait_for(lambda: not lock_redis.our_keys())


def test_publish_mode_leaves_the_check_to_the_worker(celery_setup, lock_redis):
    celery_setup.configure(lockable_on_redis_error="publish")
    tasks = celery_setup.tasks
    lock_redis.kill()
    first, second = (tasks["period"].delay("k", label) for label in ("first", "second"))
    laned = [tasks["laned"].delay("lane", number) for number in range(5)]
    assert not first.duplicate and not second.duplicate
    celery_setup.start_worker().wait_for_log("Guarded tasks wait until Redis is back")
    lock_redis.start()
    assert first.get(30) == "first"
    with pytest.raises(TaskLocked):
        second.get(30)
    laned[-1].get(30)
    assert celery_setup.history.labels(key="lane") == list(range(5))


def test_a_task_that_ends_or_retries_during_an_outage_loses_nothing(celery_setup, lock_redis):
    tasks, history = celery_setup.tasks, celery_setup.history
    celery_setup.start_worker()
    ending, retrying = tasks["laned"].delay("lane", 0, hold="end"), tasks["finished"].delay(hold="end", then=["retry"])
    behind = tasks["laned"].delay("lane", 1)
    history.started(0), history.started("k")
    lock_redis.kill()
    history.release("end")
    assert ending.get(30) == 0
    stays(lambda: len(history.runs()) == 2, LEASE * 1.2)
    lock_redis.start()
    assert [behind.get(30), retrying.get(30), ending.state] == [1, "k", "SUCCESS"]
    assert len(history.runs()) == 4
    wait_for(lambda: not lock_redis.our_keys())


@pytest.mark.parametrize("lock", [{}, {"lock_until": "finished"}], ids=["lane", "lane and lock"])
def test_a_retry_that_its_lane_kept_runs_once_though_the_reply_was_lost(celery_setup, lock_redis, proxy_to, lock):
    task, history, proxy = celery_setup.tasks["laned"], celery_setup.history, proxy_to(lock_redis)
    celery_setup.start_worker(lockable_redis=f"{proxy.url}?socket_timeout=1")
    task.apply_async(("lane", "retries"), {"hold": "end", "then": ["retry"]}, **lock)
    history.started("retries")
    proxy.cut_after(lock_redis.redis.script_load(script("scheduler/add").text).encode())
    history.release("end")
    history.ended("retries")
    proxy.mend()
    history.ended("retries", count=2)
    task.apply_async(("lane", "last"), countdown=1).get(30)
    wait_for(lambda: not lock_redis.our_keys())
    assert [(run.label, run.retries) for run in history.runs()] == [("retries", 0), ("retries", 1), ("last", 0)]


def test_in_publish_mode_a_call_that_joined_runs_once_though_the_reply_was_lost(celery_setup, monkeypatch):
    celery_setup.configure(lockable_on_redis_error="publish")
    task, history, join = celery_setup.tasks["laned"], celery_setup.history, Scheduler.add

    def join_unanswered(*args, **kwargs):
        runtime.store_for(celery_setup.app).run(join(*args, **kwargs))
        history.release("end")
        history.ended("second")
        wait_for(lambda: not [key for key in celery_setup.redis.our_keys() if ":slots:" in key])
        raise RedisUnavailable("timed out")

    celery_setup.start_worker()
    task.delay("lane", "first", hold="end")
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "add", join_unanswered)
        task.delay("lane", "second")
    task.apply_async(("lane", "last"), countdown=0.5).get(30)
    assert history.labels() == ["first", "second", "last"]
    celery_setup.no_keys_left()


def test_a_standby_waits_when_redis_restarts_empty_under_a_running_task(celery_setup, tmp_path, proxy_to, request):
    forgetful = RedisServer(tmp_path / "forgetful")
    request.addfinalizer(forgetful.teardown)
    celery_setup.configure(lockable_serial_queues="ledger", lockable_redis=forgetful.url, lockable_lease=4)
    history, proxy = celery_setup.history, proxy_to(forgetful)
    owner = celery_setup.start_worker(lockable_redis=proxy.url)
    for number in range(3):
        celery_setup.tasks["plain"].apply_async(("ledger", number), {"hold": "end"}, queue="ledger")
    history.started(0)
    celery_setup.start_worker()
    wait_for(lambda: forgetful.redis.zcard("lockable:v1:{serial}:leases") == 2)
    proxy.cut()  # so that the standby is the first to come back
    forgetful.restart()
    wait_for(lambda: forgetful.redis.zcard("lockable:v1:{serial}:leases") == 1)
    stays(lambda: len(history.runs()) == 1, 1.5)
    proxy.mend()
    owner.wait_for_log("Lost the lease on serial queue 'ledger'")
    stays(lambda: len(history.runs()) == 1, 3)
    history.release("end")
    history.ended(2)
    assert history.labels() == [0, 1, 2] and most_at_once(history.runs()) == 1


def test_a_chain_step_whose_lock_was_taken_late_by_a_stalled_redis_is_not_its_own_duplicate(celery_setup, lock_redis):
    tasks = celery_setup.tasks
    celery_setup.start_worker(concurrency=1)
    tasks["finished"].delay("loads the scripts").get(30)
    lock_redis.freeze()
    result = (tasks["plain"].si("first") | tasks["finished"].si("second"))()
    celery_setup.worker.container.wait_for_log("unchecked, for the worker to check")
    lock_redis.thaw()
    assert result.get(30) == "second"


@pytest.mark.parametrize("task", ["finished", "laned"])
def test_a_task_may_replace_itself_while_redis_is_down(celery_setup, lock_redis, task):
    celery_setup.configure(lockable_lease=20)
    celery_setup.start_worker()
    history = celery_setup.history
    result = celery_setup.tasks[task].delay("k", "first", hold="outage", then=["replace"])
    history.started("first")
    lock_redis.kill()
    history.release("outage")
    history.ended("first")
    lock_redis.start()
    assert result.get(30) == "first replaced"
    assert history.labels() == ["first", "first replaced"] and most_at_once(history.runs()) == 1


def test_a_gevent_task_frees_its_lock_while_the_worker_waits_for_the_broker(celery_setup, lock_redis):
    task, history = celery_setup.tasks["finished"], celery_setup.history
    worker = celery_setup.start_worker("--without-heartbeat", pool="gevent")
    task.apply_async(("k",), {"hold": "end"}, ignore_result=True)
    history.started("k")
    celery_setup.redis.kill()
    worker.wait_for_log("Trying again in 6.00 seconds")
    history.release("end")
    wait_for(lambda: not task.is_locked("k"))
    assert "Trying again in 8.00 seconds" not in worker.logs()
    celery_setup.redis.start()


def test_a_gevent_time_limit_that_strikes_while_redis_stalls_does_not_wedge_the_call(celery_setup, lock_redis):
    celery_setup.configure(lockable_lease=10)
    worker = celery_setup.start_worker(pool="gevent")
    result = celery_setup.tasks["finished"].apply_async(countdown=1.5, time_limit=0.5)
    worker.wait_for_log(f"[{result.id}] received")
    lock_redis.freeze()
    stays(lambda: not result.ready(), 2.3)
    lock_redis.thaw()
    assert result.get(30) == "k"


@each_transport
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_worker_that_cannot_reach_its_broker_lets_go_of_what_has_ended(celery_setup, proxy_to, pool):
    celery_setup.configure(lockable_serial_queues="ledger", lockable_redis=celery_setup.redis.url)
    tasks, history, proxy = celery_setup.tasks, celery_setup.history, proxy_to(celery_setup.broker.container)
    lonely = celery_setup.start_worker(pool=pool, broker_url=proxy.url)
    for number in range(2):
        tasks["laned"].delay("lane", f"lane {number}", hold="end")
        tasks["plain"].apply_async((f"ledger {number}",), {"hold": "end"}, queue="ledger")
    history.started("lane 0"), history.started("ledger 0")
    lonely.wait_for_log(f"[{tasks['finished'].delay('prefetched').id}] received")
    proxy.refuse()
    lonely.wait_for_log("Cannot connect to")
    wait_for(lambda: not tasks["finished"].is_locked("prefetched"), LEASE + 5)
    celery_setup.start_worker()
    history.release("end")
    history.ended("lane 1"), history.ended("ledger 1")
    proxy.mend()
    lonely.wait_for_log("Connected to", 2)
    celery_setup.processes[1].kill()
    assert tasks["laned"].delay("afterwards").get(30) == "afterwards"
