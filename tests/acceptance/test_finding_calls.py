"""Operators see a call's whole history, and can find it by whatever they have copied."""

import time

import pytest

from celery_lockable import operations
from celery_lockable.operations.call_info import search
from celery_lockable.operations.lane_info import view_lane
from tests.support.waiting import wait_for


@pytest.mark.parametrize("task", ["finished", "laned"])
def test_a_call_that_retries_shows_its_whole_age_and_its_attempt(celery_setup, task):
    app, history = celery_setup.app, celery_setup.history
    celery_setup.start_worker()
    result = celery_setup.tasks[task].delay(hold="end", then=["retry", "retry_tomorrow"])
    first = history.started("k")
    assert wait_for(lambda: "has run for" in (it := operations.explain(app, result.id)).reason and it).attempt == 1
    assert operations.explain(app, result.id).running_for >= 1
    history.release("end")
    info = wait_for(lambda: (it := operations.explain(app, result.id)) and it.attempt == 3 and it.starts_in and it)
    assert info.since <= first.start and info.running_for is None
    assert "attempt 3" in info.reason and "nothing needs doing" not in info.reason
    at_least = time.time() - first.start
    if task == "finished":
        assert {(lock.attempt, lock.age >= at_least) for lock in operations.list_locks(app)} == {(3, True)}
    else:
        assert view_lane(app, "k").slots[0].in_slot_for >= at_least


def test_a_search_finds_a_call_that_holds_a_lock_or_waits_in_a_serial_queue_or_has_ended(celery_setup):
    app, tasks = celery_setup.app, celery_setup.tasks
    celery_setup.configure(lockable_serial_queues=["ledger"])
    queued = [tasks["plain"].apply_async(queue="ledger") for _ in range(3)]
    assert (search(app, queued[2].id).state, search(app, f" plain[{queued[2].id}] ").position) == ("queued", 3)

    celery_setup.start_worker("-Q", "celery")
    holder = tasks["plain"].apply_async(kwargs={"hold": "end", "inside": "stock"}, task_id='odd "id" [1]')
    celery_setup.history.started("k")
    (lock,) = operations.list_locks(app)
    assert (lock.key, lock.task_name, lock.task_id) == ("stock", "plain", holder.id) and " " not in lock.host
    assert "holds the lock 'stock'" in search(app, holder.id).reason

    celery_setup.history.release("end")
    holder.get(30)
    assert search(app, holder.id).state == "ended" and "SUCCESS" in search(app, holder.id).reason
    assert operations.explain(app, holder.id) is None and search(app, "unknown") is None
