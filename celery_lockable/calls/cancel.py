"""Cancels a call that has not started. One script decides, so either the cancel wins or the start does.

That script is the scheduler's if the scheduler has the call, and otherwise the lock's or the delayed note's.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from time import time
from typing import Any

from celery import states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError

from celery_lockable import runtime
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.limits.call_notes import DelayedNote, find_delayed, find_notes
from celery_lockable.outcome import record_failure, stored_state
from celery_lockable.scheduled_calls import chores
from celery_lockable.scheduler import Handed, Scheduler
from celery_lockable.store import Store
from celery_lockable.store.commands import Command
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import BEGUN, new_token
from celery_lockable.store.scan import pages
from celery_lockable.task_locks.claims import Claim, LockEntry, TaskLease, TaskLock, claims_of, find_lock

logger = logging.getLogger(__name__)


def cancel(
    app: App,
    store: Store,
    task_id: str,
    request_id: str,
    on_win: Callable[[], object] = lambda: None,
    *,
    leaves_recording: bool = False,
) -> bool:
    """Cancel the call and record it as revoked. Return whether the cancel won.

    If this raises, calling it again finishes the work. A repeat with the same ``request_id`` wins again.
    ``on_win`` is called once the call can no longer run, and before its ending is recorded.
    With ``leaves_recording``, a worker records a scheduled call's ending, as this process may lack its errbacks.
    """
    commands: list[Command[Any]] = [find_lock(store, task_id), find_delayed(store, task_id)]
    lock, delayed = store.run_all(commands)
    claims = claims_of(store, lock, task_id) if lock else []
    if any(claim["state"] in BEGUN for claim in claims):
        return False
    answer = store.run(Scheduler(store).cancel(task_id, request_id))
    if answer.status == "cancelled":
        on_win()
    for chore in answer.handed:
        if leaves_recording:
            store.run(chores.free_lock(store, chore))
            store.run(Scheduler(store).chore_done(chore, failed=True))
        else:
            _record_now(app, store, chore)
    if answer.status != "unknown":
        return answer.status == "cancelled"

    task = claims[0]["task"] if claims else delayed and delayed.task
    note = delayed and DelayedNote(store, task_id, delayed.call)
    if lock:
        is_over = lock.mode == "period" and _has_run(app, task, task_id)
        if is_over or not _cancel_by_lock(store, lock, task_id, request_id):
            return False
        if note:
            store.run(note.take())
    elif not (note and store.run(note.cancel(request_id, max(delayed.eta - time(), 0)))):
        return False
    on_win()
    # Only the call's message names the workflow's later steps, so the worker that has or gets it fails them.
    ignored = getattr(app.tasks.get(task or ""), "ignore_result", False)
    request = Context(id=task_id, task=task, ignore_result=ignored, delivery_info={})
    record_failure(app, request, TaskRevokedError("cancelled"), states.REVOKED)
    return True


def cancel_known(app: App, store: Store, task_ids: list[str], request_id: str) -> None:
    """Cancel the ids that Redis may know, when a worker hears a revoke. Most are plain tasks, or already cancelled."""
    for task_id in _known_ids(store, task_ids):
        cancel(app, store, task_id, request_id)


def cancel_first(app: App, task_ids: list[str], *, terminate: bool) -> None:
    """Make ``result.revoke()`` free the call's lock or burst before it returns.

    Celery only broadcasts a revoke. Until a worker had heard it, a new call would be given the revoked call's id.
    This never raises: the revoke must still reach the workers, which then cancel the calls.
    """
    try:
        with suppress(ConfigurationError):  # the app has no Redis, and so no guarded calls
            if runtime.settings_for(app).enabled:
                store = runtime.store_for(app)
                for task_id in _known_ids(store, task_ids):
                    if not cancel(app, store, task_id, new_token(), leaves_recording=True):
                        _mark_revoked(app, store, task_id, terminate=terminate)
    except Exception as error:
        logger.warning("A revoked call keeps its lock until a worker hears the revoke: %s", describe(error))


def _known_ids(store: Store, task_ids: Iterable[str]) -> Iterator[str]:
    """Yield the ids that Redis may know. One round trip checks many ids, so revoking plain tasks stays quick."""
    for page in pages(task_ids):
        commands: list[Command[Any]] = [Scheduler(store).known_ids(page), *find_notes(store, page)]
        scheduled, *answers = store.run_all(commands)
        known = {*scheduled, *(page[index // 2] for index, flag in enumerate(chain(*answers)) if flag)}
        yield from (task_id for task_id in page if task_id in known)


def _mark_revoked(app: App, store: Store, task_id: str, *, terminate: bool) -> None:
    """Mark the lock of a call that it was too late to cancel, so that a new call gets in at once."""
    lock = store.run(find_lock(store, task_id))
    # A body that is left to run to its end keeps its period, and so does one that has ended.
    if lock and (lock.mode != "period" or (terminate and not _has_run(app, None, task_id))):
        store.run(TaskLock(store, lock.key).mark_revoked(task_id))


def _record_now(app: App, store: Store, chore: Handed) -> None:
    """Record an ending in this process. If that fails, a worker takes the chore up at once."""
    try:
        store.run(chores.record(app, store, chore))
    except Exception:
        with suppress(LockableError):
            store.run(Scheduler(store).chore_done(chore, failed=True))
        raise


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
