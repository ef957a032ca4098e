"""Run an eager call under its run limits. It waits for them where it is made, as ordinary code does."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress

from celery_lockable import runtime
from celery_lockable.calls.back_off import BackOff
from celery_lockable.calls.options import CallOptions, check_task
from celery_lockable.compat.types import Task
from celery_lockable.locks import Lock, ReadWriteLock, RLock, Semaphore
from celery_lockable.model.run_limits import RunLimit
from celery_lockable.rate_limit import RateLimit
from celery_lockable.store.commands import T


def run_under_limits(task: Task, body: Callable[[], T]) -> T:
    """Take the task's run limits and run ``body``. After a back-off, do both again."""
    request = task.request
    if request.get("lockable_has_limits"):  # a subclass's `__call__` has called its base's
        return body()
    check_task(task)
    limits = CallOptions(task.name, task, request.args or (), request.kwargs or {}, {}).run_limits()
    request.lockable_has_limits = True
    while True:
        with suppress(BackOff), ExitStack() as stack:
            request.lockable_rates, request.lockable_reported = {}, set()  # for `report_cost`
            for limit in limits if runtime.settings_for(task.app).enabled else ():
                stack.enter_context(taken := _object_for(limit))
                if limit.rate:
                    request.lockable_rates[limit.name] = taken
            return body()


def _object_for(limit: RunLimit) -> AbstractContextManager[object]:
    if limit.rate:
        return RateLimit(limit.name, limit.rate, burst=limit.limit, cost=limit.cost)
    if limit.kind == "semaphore":
        return Semaphore(limit.name, limit.limit, lease=limit.lease)
    if limit.kind == "lock":
        return (RLock if limit.reentrant else Lock)(limit.name, lease=limit.lease)
    both = ReadWriteLock(limit.name, lease=limit.lease)
    return both.read if limit.kind == "read" else both.write
