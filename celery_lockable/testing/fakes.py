"""What the fixtures give a test: made-up holders of locks and limits, and a lease for a task without a worker."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from time import time_ns
from uuid import uuid4

from celery_lockable import runtime
from celery_lockable.errors import LockLost, TaskLocked
from celery_lockable.limits.running import CurrentLease
from celery_lockable.locks.rules import BaseLock
from celery_lockable.locks.semaphores import PermitRequest
from celery_lockable.model.routes import serial_queue_of
from celery_lockable.model.task_class import guards_itself, is_lockable
from celery_lockable.rate_limit import RateLimit
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.store.lease import new_token, process_name
from celery_lockable.task_locks.claims import Claim, ClaimState, TaskLock


class HeldLock(AbstractContextManager["HeldLock"]):
    """A task lock that a made-up call holds. As a context manager it is released on exit."""

    def __init__(self, store: Store, key: str, task_name: str, digest: str = "") -> None:
        self.key = key
        #: The id that a duplicate's result gets.
        self.task_id = str(uuid4())
        self._store, self._lock = store, TaskLock(store, key)
        self._claim = claim = Claim(new_token(), self.task_id, task_name, "finished", digest)
        if holder := store.run(
            self._lock.admit(claim, ClaimState.QUEUED, store.settings.queued_period, process_name())
        ):
            raise TaskLocked(key, holder.task_id)

    def release(self) -> None:
        self._store.run(self._lock.withdraw(self._claim))

    def __exit__(self, *exc_info: object) -> None:
        self.release()


class HeldLimit(AbstractContextManager["HeldLimit"]):
    """A lock or semaphore with no permit left, or a rate that backs off. As a context manager it is freed on exit."""

    def __init__(self, store: Store, limit: BaseLock | RateLimit) -> None:
        self._store, seconds = store, store.settings.queued_period
        self._releases: list[Callable[[], Awaitable[bool]]] = []
        if isinstance(limit, RateLimit):
            store.run(Scheduler(store).back_off(limit.name, seconds))
            self._releases.append(lambda: Scheduler(store).end_back_off(limit.name))
            return
        for _ in range(1 if limit._wanted.kind.is_side else limit.limit):
            request = PermitRequest(store, limit._wanted, new_token(), seconds)
            if store.run(request.take_if_free()):
                self._releases.append(request.give_up)

    def release(self) -> None:
        while self._releases:
            self._store.run(self._releases.pop()())

    def __exit__(self, *exc_info: object) -> None:
        self.release()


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
