"""A task that looks guarded but is not is reported, and no other task is."""

import pytest
from celery import Celery, Task

from celery_lockable import LockableTask
from celery_lockable.calls.audit import task_faults


class Batches(Task):
    """celery-batches replaces the strategy in this way."""

    def Strategy(self, task, app, consumer): ...


class LockableBatches(Batches, LockableTask): ...


def app_with(name="report", **options):
    app = Celery(set_as_current=False)
    app.conf.update(lockable_serial_queues=["ledger*"], task_routes={"routed": "ledger.eu"})

    @app.task(name=name, shared=False, **options)
    def body(): ...

    return app


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lock_until": "finished", "concurrency_key": "k"}, "concurrency_key and lock_until but is not a Lockable"),
        ({"base": LockableTask, "concurrency_limit": 2}, "concurrency_limit but no concurrency_key"),
        ({"base": LockableBatches, "lock_until": "finished"}, "cannot hold its lock"),
        ({"base": Batches, "queue": "ledger"}, "the serial queue 'ledger'"),
        ({"base": Batches, "name": "routed"}, "the serial queue 'ledger.eu'"),
    ],
)
def test_a_task_that_only_looks_guarded_is_named_once(options, words):
    app = app_with(**options)
    (fault,) = task_faults(app)
    assert fault.startswith(f"The task {options.get('name', 'report')} ") and words in fault
    assert list(app.amqp.queues) == ["celery"]  # a worker would consume from any queue that the audit added


@pytest.mark.parametrize(
    "options",
    [
        {"lock_key": "another library's", "on_locked": "skip"},
        {"base": LockableTask, "lock_key": "for calls that pass lock="},
        {"base": LockableTask, "concurrency_key": "k", "concurrency_limit": 2, "queue": "ledger"},
        {"base": LockableBatches},
    ],
)
def test_a_sound_task_is_no_fault(options):
    assert task_faults(app_with(**options)) == []
