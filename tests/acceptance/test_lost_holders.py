"""Something happens to a lock's holder or its caller: the lock keeps its promise, and no duplicate is left waiting."""

import copy
import pickle

import kombu
import pytest
from celery import signals
from celery.exceptions import TimeoutError

from celery_lockable import TaskLocked, operations
from tests.support import topologies
from tests.support.matrix import each_broker
from tests.support.processes import RedisServer
from tests.support.site import APP, LEASE
from tests.support.waiting import stays, wait_for

DAY = 86400

needs_batches = pytest.mark.skipif(not hasattr(kombu.Producer, "batch"), reason="this kombu has no batches")


def call_and_die(site, moment, **options):
    """A caller is killed at a signal of Celery's."""
    program = f"""
import os
from celery import signals
from {APP} import app
signals.{moment}.connect(lambda **_: os.kill(os.getpid(), 9), weak=False)
app.tasks["job"].apply_async(("k",), **{options!r})
"""
    assert site.spawn(f"caller{len(site.processes)}", "-c", program).wait() != 0


def test_a_period_is_whole_though_the_connection_drops_after_the_publish(celery_setup, tmp_path):
    with topologies.running(RedisServer(tmp_path / "locks")) as locks:
        task = celery_setup.tasks["job"]
        celery_setup.configure(lockable_redis=locks.url)

        def drop(**_):
            locks.drop_connections()

        signals.after_task_publish.connect(drop)
        try:
            for key in range(5):
                task.apply_async((key,), lock=DAY)
        finally:
            signals.after_task_publish.disconnect(drop)
        assert all(task.lock_ttl(key) > DAY - 60 for key in range(5))


@pytest.mark.parametrize("has_lapsed", [False, True])
def test_the_worker_restores_the_period_of_a_caller_that_was_killed_after_the_publish(celery_setup, has_lapsed):
    task = celery_setup.tasks["job"]
    if not has_lapsed:
        celery_setup.start_worker()
    call_and_die(celery_setup, "after_task_publish", lock=DAY)
    if has_lapsed:
        wait_for(lambda: not task.is_locked("k"))
        celery_setup.start_worker()
    celery_setup.history.ended("k")
    assert DAY - 60 < task.lock_ttl("k") < DAY
    task.unlock("k")
    celery_setup.no_keys_left()


def test_the_worker_does_not_restore_a_period_that_was_unlocked(celery_setup):
    task = celery_setup.tasks["job"]
    result = task.apply_async(("k",), lock=DAY)
    assert task.unlock("k")
    stays(lambda: not task.is_locked("k"), LEASE)
    celery_setup.start_worker()
    assert result.get(30) == "k" and not task.is_locked("k")


@needs_batches
@pytest.mark.parametrize("options", [{"lock_until": "finished"}, {"lock": DAY}, {"lock": LEASE}])
def test_a_discarded_batch_frees_its_locks_and_fails_their_duplicates(celery_setup, options):
    task = celery_setup.tasks["job"]
    with (
        pytest.raises(ZeroDivisionError),
        celery_setup.app.producer_or_acquire() as producer,
        producer.batch() as batch,
    ):
        task.apply_async(("flushed",), producer=producer, lock=DAY)
        batch.flush()
        task.apply_async(("discarded",), producer=producer, **options)
        duplicate = task.apply_async(("discarded",), **options)
        raise ZeroDivisionError
    assert duplicate.duplicate and not task.is_locked("discarded") and task.lock_ttl("flushed") > DAY - 60
    assert "discarded" in str(duplicate.get(30, propagate=False))


@needs_batches
def test_a_call_keeps_its_lock_while_its_batch_is_open_and_has_it_whole_afterwards(celery_setup):
    task = celery_setup.tasks["finished"]
    with celery_setup.app.producer_or_acquire() as producer, producer.batch():
        task.apply_async(("k",), producer=producer)
        stays(lambda: task.is_locked("k"), LEASE * 1.2)
    assert task.lock_ttl("k") > 3000


@pytest.mark.parametrize("options", [{"lock_until": "finished"}, {"lock": DAY}])
def test_a_duplicate_stops_waiting_for_a_holder_that_was_killed(celery_setup, options):
    task, worker = celery_setup.tasks["job"], celery_setup.start_worker()
    holder = task.apply_async(("k",), {"hold": "never"}, **options)
    celery_setup.history.started("k")
    early, late = (task.apply_async(("k",), **options) for _ in range(2))
    with pytest.raises(TimeoutError):
        early.get(1)
    worker.kill()
    with pytest.raises(TaskLocked, match=holder.id):
        early.get(30)
    assert isinstance(late.get(30, propagate=False), TaskLocked)
    assert pickle.loads(pickle.dumps(late)).id == copy.copy(late).id == holder.id


def test_a_duplicate_stops_waiting_for_a_holder_whose_caller_died_before_the_publish(celery_setup):
    celery_setup.configure(lockable_lease=5)
    call_and_die(celery_setup, "before_task_publish", lock_until="finished")
    (lock,) = operations.list_locks(celery_setup.app)
    duplicate = celery_setup.tasks["job_late"].apply_async(("k",), lock_until="finished", lock_key=lock.key)
    with pytest.raises(TaskLocked):
        duplicate.get(30)


def test_a_duplicate_waits_for_a_holder_that_will_be_delivered_again(celery_setup):
    celery_setup.configure(broker_transport_options={"visibility_timeout": 1})
    task, worker = celery_setup.tasks["finished_late"], celery_setup.start_worker()
    task.delay("k", hold="end"), celery_setup.history.started("k")
    duplicate = task.delay("k")
    worker.kill()
    wait_for(lambda: not task.is_locked("k"))
    with pytest.raises(TimeoutError):
        duplicate.get(2)
    celery_setup.history.release("end")
    celery_setup.start_worker()
    assert duplicate.get(30) == "k"


def test_a_duplicate_waits_for_a_holder_that_is_in_the_broker_for_longer_than_its_lock(celery_setup):
    celery_setup.configure(lockable_queued_period=LEASE * 1.5)
    task, duplicates = celery_setup.tasks["job"], {}
    kinds = {"period": {"lock": LEASE}, "finished": {"lock_until": "finished"}}
    for key, options in kinds.items():
        task.apply_async((key,), **options)
        duplicates[key] = task.apply_async((key,), **options)

    def call_again(**_):
        signals.before_task_publish.disconnect(call_again)
        duplicates["sending"] = task.apply_async(("sending",), lock=LEASE * 1.5)

    signals.before_task_publish.connect(call_again)
    task.apply_async(("sending",), lock=LEASE * 1.5)
    assert all(result.duplicate for result in duplicates.values())
    for key, seconds in {"sending": LEASE * 2.5, "period": LEASE * 0.7, "finished": LEASE * 0.7}.items():
        with pytest.raises(TimeoutError):
            duplicates[key].get(seconds)
    celery_setup.start_worker()
    assert {key: result.get(30) for key, result in duplicates.items()} == {key: key for key in duplicates}


def test_a_duplicate_waits_for_the_task_that_replaced_its_holder(second):
    task, history = second.tasks["replaced_by_plain"], second.history
    task.delay("k")
    duplicate = task.delay("k")
    second.start_worker()
    history.started("k")
    wait_for(lambda: not task.is_locked("k"))
    with pytest.raises(TimeoutError):
        duplicate.get(LEASE * 1.5)
    history.release("end")
    assert duplicate.get(30) == "k"


@each_broker
def test_a_call_that_follows_a_revoke_at_once_runs(second):
    worker, tasks, history = second.start_worker(concurrency=4), second.tasks, second.history
    second.wait_until_listening(worker)
    kinds = {
        "finished": {"countdown": 60},
        "period": {"countdown": 60},
        "coalesced": {"countdown": 60},
        "debounced": {},
    }
    results = {}
    for name, options in kinds.items():
        for key in (f"{name} {number}" for number in range(5)):
            tasks[name].apply_async((key, "old"), **options).revoke()
            results[key] = tasks[name].delay(key)
    for key in (f"racing {number}" for number in range(20)):  # the old call may be at any step of its start
        tasks["finished"].delay(key, "racing").revoke()
        results[key] = tasks["finished"].delay(key)
    assert {key: result.get(30) for key, result in results.items()} == {key: key for key in results}
    assert "old" not in history.labels()


@pytest.mark.parametrize("name", ["finished", "period"])
def test_a_call_that_follows_a_terminate_at_once_runs(celery_setup, name):
    task, history = celery_setup.tasks[name], celery_setup.history
    celery_setup.wait_until_listening(celery_setup.start_worker())
    old = task.delay("k", "old", hold="never")
    history.started("old")
    old.revoke(terminate=True)
    assert task.delay("k", "new").get(30) == "new"


def test_a_revoke_goes_out_while_the_locks_redis_is_down(celery_setup, tmp_path):
    with topologies.running(RedisServer(tmp_path / "locks")) as locks:
        celery_setup.configure(lockable_redis=locks.url)
        celery_setup.wait_until_listening(celery_setup.start_worker())
        result = celery_setup.tasks["plain"].apply_async(countdown=60)
        locks.kill()
        result.revoke()
        wait_for(lambda: result.state == "REVOKED")
