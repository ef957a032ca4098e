"""Removes the stored failure of a call that is about to run again, so that ``get`` waits for that run."""

from __future__ import annotations

from celery import states
from celery.app.task import Context

from celery_lockable.compat.types import App
from celery_lockable.errors import LockLost
from celery_lockable.locks import Lock
from celery_lockable.outcome import backend_for, later_steps_of, result_time, stored_state
from celery_lockable.store import Store


class ResultsLock(Lock):
    """Hold this from finding a call failed until it may run again.

    Otherwise a second operator could remove the result of the run that the first one has started.
    """

    def __init__(self, store: Store) -> None:
        super().__init__("celery_lockable: replay")
        self._own_store = store

    def _store(self) -> Store:
        return self._own_store

    def check(self) -> None:
        permit = self._find(self._holdings())
        if not (permit and permit.lease.valid):
            raise LockLost("this process was held up for a lease, so another may have sent these calls again")


def has_succeeded_since(app: App, request: Context, since: float) -> bool:
    """Whether a call that counts as failed has succeeded after the Unix time ``since``, as a slow one may."""
    return stored_state(app, request) == states.SUCCESS and (result_time(app, request) or 0) > since


def forget_failure(app: App, request: Context, lock: ResultsLock) -> None:
    for task_id in (request.id, *later_steps_of(request)):
        lock.check()
        backend_for(app, request).forget(task_id)
