"""Locks and limits that a test holds, so that its calls find them taken."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from uuid import uuid4

from celery_lockable.errors import TaskLocked
from celery_lockable.locks.rules import BaseLock
from celery_lockable.locks.semaphores import PermitRequest
from celery_lockable.rate_limit import RateLimit
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.store.lease import new_token, process_name
from celery_lockable.task_locks.claims import Claim, ClaimState, TaskLock


class HeldLock:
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

    def __enter__(self) -> HeldLock:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


class HeldLimit:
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

    def __enter__(self) -> HeldLimit:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()
