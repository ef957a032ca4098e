"""``lockable_task`` makes tasks that run and lock."""

from typing import Generic, TypeVar

import pytest
from celery import Task, current_app

from celery_lockable import ConfigurationError, LockableTask, lockable_task

T = TypeVar("T")


@pytest.fixture(autouse=True)
def no_leaked_shared_tasks(monkeypatch):
    monkeypatch.setattr("celery._state._on_app_finalizers", set())


@pytest.mark.parametrize("app", ["given", "proxy", "none"])
def test_a_decorated_task_runs_and_locks(site, app):
    site.app.conf.task_always_eager = True

    @lockable_task({"given": site.app, "proxy": current_app, "none": None}[app], bind=True, lock_period=10)
    def double(self, number):
        return isinstance(self, LockableTask), number * 2

    first, second = double.delay(21), double.delay(21)
    assert first.get() == (True, 42)
    assert (first.duplicate, second.duplicate, second.id) == (False, True, first.id)


def echo(number):
    return number


def test_a_base_may_have_type_parameters_or_none(site):
    class Bare(Generic[T], LockableTask):
        lock_period = 10

    class Typed(LockableTask[[int], int]):
        lock_period = 10

    for base in (Bare, Typed):
        task = lockable_task(site.app, base=base, name=base.__name__)(echo)
        assert isinstance(task, base)
        assert [task.delay(1).duplicate, task.delay(1).duplicate] == [False, True]


def test_a_decorator_that_would_not_lock_is_refused():
    with pytest.raises(ConfigurationError, match=r"write @lockable_task\(app\) or"):
        lockable_task(lambda: None)
    with pytest.raises(ConfigurationError, match="must derive from LockableTask"):
        lockable_task(base=Task)
