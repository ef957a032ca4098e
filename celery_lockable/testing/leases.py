"""Leases for tasks that a test runs without a worker."""

from __future__ import annotations

from time import time_ns

from celery_lockable import runtime
from celery_lockable.calls.route import serial_queue_of
from celery_lockable.errors import LockLost
from celery_lockable.limits.running import CurrentLease
from celery_lockable.model.task_class import guards_itself, is_lockable


class FakeLease(CurrentLease):
    """A lease that stands until the test calls :meth:`lose`. Like a real one, it takes its fence from the clock."""

    def __init__(self) -> None:
        self.fence, self._is_lost = time_ns() // 1000, False

    def lose(self) -> None:
        self._is_lost = True

    def check(self) -> None:
        if self._is_lost:
            raise LockLost("the lease is lost, as the test has called lose()")


def real_or_eager(real: CurrentLease | None) -> CurrentLease | None:
    """Return the real lease if there is one. Otherwise give an eager run a fake one, if a worker would guard it.

    Only tests may do this. In production, ``apply()`` holds nothing, and its fence would shut out the true holder.
    """
    if real:
        return real
    task = runtime.current_task_app().current_worker_task
    if not (task and task.request.is_eager):
        return None
    if (is_lockable(task) and guards_itself(task)) or serial_queue_of(task, task.request.args, {}):
        lease: FakeLease = vars(task.request).setdefault("lockable_lease", FakeLease())
        return lease
    return None
