"""Cancels a call that has not started. One script decides, so either the cancel wins or the start does.

That script is the scheduler's if the scheduler has the call, and otherwise the lock's or the delayed note's.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from time import time

from celery import states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError

from celery_lockable import runtime
from celery_lockable.calls.whereabouts import known_ids, look_up
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.limits.call_notes import DelayedNote, LockEntry, find_lock
from celery_lockable.outcome import record_failure, stored_state
from celery_lockable.scheduled_calls import chores
from celery_lockable.scheduler import Handed, Scheduler
from celery_lockable.store import Store
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import BEGUN, new_token
from celery_lockable.task_locks.claims import Claim, TaskLease, TaskLock

logger = logging.getLogger(__name__)


def cancel(app: App, store: Store, task_id: str, request_id: str, on_win: Callable[[], object] | None = None) -> bool:
    """Cancel the call and record it as revoked. Return whether the cancel won.

    If this raises, calling it again finishes the work. A repeat with the same ``request_id`` wins again.
    ``on_win`` is called once the call can no longer run, and before its ending is recorded.
    """
    return _cancel(app, store, task_id, request_id, lambda chore: record_now(app, store, chore), on_win)


def cancel_known(app: App, store: Store, task_ids: list[str], request_id: str) -> None:
    """Cancel the ids that Redis may know, when a worker hears a revoke. Most are plain tasks, or already cancelled."""
    for task_id in known_ids(store, task_ids):
        cancel(app, store, task_id, request_id)


def record_now(app: App, store: Store, chore: Handed) -> None:
    """Record an ending in this process. If that fails, a worker takes the chore up at once."""
    try:
        store.run(chores.record(app, store, chore))
    except Exception:
        with suppress(LockableError):
            store.run(Scheduler(store).chore_done(chore, failed=True))
        raise


def cancel_first(app: App, task_ids: list[str], *, terminate: bool) -> None:
    """Make ``result.revoke()`` free the call's lock or burst before it returns.

    Celery only broadcasts a revoke. Until a worker had heard it, a new call would be given the revoked call's id.
    This never raises: the revoke must still reach the workers, which then cancel the calls.
    """
    try:
        with suppress(ConfigurationError):  # the app has no Redis, and so no guarded calls
            if runtime.settings_for(app).enabled:
                store = runtime.store_for(app)
                for task_id in known_ids(store, task_ids):
                    _cancel_for_revoke(app, store, task_id, terminate=terminate)
    except Exception as error:
        logger.warning("A revoked call keeps its lock until a worker hears the revoke: %s", describe(error))


def _cancel_for_revoke(app: App, store: Store, task_id: str, *, terminate: bool) -> None:
    """Cancel the call or mark its lock as revoked, so that a new call gets in at once.

    A worker is left to record a stored call's ending, as the revoking process may lack the call's errbacks.
    """

    def leave_to_a_worker(chore: Handed) -> None:
        store.run(chores.free_lock(store, chore))
        store.run(Scheduler(store).chore_done(chore, failed=True))

    if _cancel(app, store, task_id, new_token(), leave_to_a_worker):
        return
    lock = store.run(find_lock(store, task_id))
    # A body that is left to run to its end keeps its period, and so does one that has ended.
    if lock and (lock.mode != "period" or (terminate and not _has_run(app, None, task_id))):
        store.run(TaskLock(store, lock.key).mark_revoked(task_id))


def _cancel(
    app: App,
    store: Store,
    task_id: str,
    request_id: str,
    record: Callable[[Handed], None],
    on_win: Callable[[], object] | None = None,
) -> bool:
    found = look_up(store, task_id)
    claims = [claim.record for claim in found.claims if claim.record["id"] == task_id]
    if any(claim["state"] in BEGUN for claim in claims):
        return False
    answer = store.run(Scheduler(store).cancel(task_id, request_id))
    if on_win and answer.status == "cancelled":
        on_win()
    for chore in answer.handed:
        record(chore)
    if answer.status != "unknown":
        return answer.status == "cancelled"
    task = claims[0]["task"] if claims else found.delayed.task if found.delayed else None
    if found.lock:
        is_over = found.lock.mode == "period" and _has_run(app, task, task_id)
        won = not is_over and _cancel_by_lock(store, found.lock, task_id, request_id)
        if won and found.delayed:
            store.run(DelayedNote(store, task_id, found.delayed.call).take())
    elif call := found.delayed:
        won = store.run(DelayedNote(store, task_id, call.call).cancel(request_id, max(call.eta - time(), 0)))
    else:
        won = False
    if not won:
        return False
    if on_win:
        on_win()
    # Only the call's message names the workflow's later steps, so the worker that has or gets it fails them.
    ignored = getattr(app.tasks.get(task or ""), "ignore_result", False)
    request = Context(id=task_id, task=task, ignore_result=ignored, delivery_info={})
    record_failure(app, request, TaskRevokedError("cancelled"), states.REVOKED)
    return True


def _cancel_by_lock(store: Store, lock: LockEntry, task_id: str, request_id: str) -> bool:
    claim = Claim(lock.ticket, task_id, "", lock.mode)
    is_still_indexed = store.run(find_lock(store, task_id)) == lock  # or another request has cancelled it meanwhile
    if not (is_still_indexed and store.run(TaskLease(store, lock.key, claim).cancel(request_id))):
        return False
    with suppress(LockableError):  # the call is cancelled either way
        store.run(TaskLock(store, lock.key).free(claim))
    return True


def _has_run(app: App, task: str | None, task_id: str) -> bool:
    """Whether the result backend says that the call has ended. A period's claim cannot tell: it outlasts its call."""
    return stored_state(app, Context(id=task_id, task=task)) in (states.SUCCESS, states.FAILURE)
