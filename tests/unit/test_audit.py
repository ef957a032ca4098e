"""A task that looks guarded but is not is reported, and no other task is."""

import pytest
from celery import Celery, Task

from celery_lockable import Lock, LockableTask, RateLimit
from celery_lockable.calls.class_checks import task_faults, task_warnings


class Batches(Task):
    """celery-batches replaces the strategy in this way."""

    def Strategy(self, task, app, consumer): ...


class LockableBatches(Batches, LockableTask): ...


class OtherLocking(Task):
    """celery-once and celery-singleton take their locks here."""

    def apply_async(self, *args, **options): ...


def app_with(name="report", **options):
    app = Celery(set_as_current=False)
    app.conf.update(lockable_serial_queues=["ledger*"], task_routes={"routed": "ledger.eu"})

    @app.task(name=name, shared=False, **options)
    def body(account): ...

    return app


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lock_until": "finished", "concurrency_key": "k"}, "concurrency_key and lock_until but is not a Lockable"),
        ({"base": LockableTask, "debounce": 2}, "write debounce_period"),
        ({"rate_limit": RateLimit("api", "1/s")}, "run_limits"),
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
    ("options", "words"),
    [
        ({"lock_key": "k", "on_locked": "raise"}, "lock_key and on_locked but no lock_period"),
        ({"lock_until": " Period ", "lock_ignore": ["account"]}, "lock_ignore and lock_until but no lock_period"),
        ({"debounce_key": "k", "lock_period": 5}, "debounce_key but no debounce_period"),
        ({"concurrency_limit": 2}, "concurrency_limit but no concurrency_key"),
        ({"max_deliveries": 3, "concurrency_key": "k"}, "max_deliveries but not acks_late"),
        ({"max_deliveries": 3, "acks_late": True}, "max_deliveries but has no lock"),
        ({"run_limits": lambda task, account: [Lock("api:{account}")]}, "'api:{account}' in its run_limits method"),
        ({"concurrency_key": lambda task, account: "{account}"}, "'{account}' in its concurrency_key method"),
        ({"debounce_periode": 2}, "did you mean debounce_period?"),
        ({"base": Task, "lock_key": "k", "max_deliveries": 3}, "lock_key and max_deliveries but is not a Lockable"),
        ({"base": Task, "debounce_key": "k", "debounce": 2}, "debounce and debounce_key but is not a Lockable"),
    ],
)
def test_an_option_that_may_apply_to_nothing_is_a_warning_and_no_fault(options, words):
    app = app_with(**{"base": LockableTask} | options)
    (warning,) = task_warnings(app)
    assert warning.startswith("The task report ") and words in warning and task_faults(app) == []


def test_tasks_with_the_same_warning_share_it():
    app = app_with(base=LockableTask, on_locked="raise")

    @app.task(name="export", base=LockableTask, shared=False, on_locked="raise")
    def export(): ...

    (warning,) = task_warnings(app)
    assert warning.startswith("Each of the tasks export, report sets on_locked")


@pytest.mark.parametrize(
    "options",
    [
        {"base": OtherLocking, "lock_key": "another library's", "on_locked": "skip"},
        {"base": LockableTask, "lock_key": "for calls that pass lock=", "lock_period": 0},
        {"base": LockableTask, "on_locked": "join", "lock_until": "started"},
        {"base": LockableTask, "concurrency_key": "k", "concurrency_limit": 2, "queue": "ledger"},
        {"base": LockableTask, "max_deliveries": 3, "acks_late": True, "name": "routed"},
        {"base": LockableTask, "max_deliveries": 3, "acks_late": True, "lock_until": "finished"},
        {"base": LockableTask, "debounce": lambda task: "a method of its own", "rate_limit": "5/s"},
        {"base": LockableTask, "debounce": 2, "debounce_period": 2},
        {"base": LockableTask, "run_limits": lambda task, account: [Lock(f"api:{account}"), Lock("{tag}")]},
        {"base": LockableTask, "run_limits": lambda task, account: [Lock("api:{account}".format_map(locals()))]},
        {"base": LockableBatches},
    ],
)
def test_a_sound_task_has_no_fault_or_warning(options):
    app = app_with(**options)
    assert task_faults(app) == task_warnings(app) == []
