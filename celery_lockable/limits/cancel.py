"""Cancelling a call that has not started. One script decides, so either the cancel wins or the start does.

That script is the lane's if the call is in one, and otherwise the lock's.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from time import time

from celery import states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError

from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.limits.lane_sending import send_slots
from celery_lockable.limits.revoking import free_limits, revoke
from celery_lockable.limits.whereabouts import Whereabouts, look_up
from celery_lockable.model.header import HEADER, MalformedHeader, NewerHeader
from celery_lockable.model.parked import Parked
from celery_lockable.outcome import record_failure, stored_state
from celery_lockable.store import Store, lane_calls
from celery_lockable.store.call_notes import DelayedNote, LockEntry, find_lock
from celery_lockable.store.lanes import Lane, Slot
from celery_lockable.store.lease import BEGUN, new_token
from celery_lockable.store.task_locks import Claim, TaskLease, TaskLock

logger = logging.getLogger(__name__)


#: It is given a call that has been taken out of its lane: that lane's name, its name there, and its message.
Record = Callable[[str, str, bytes], None]


def cancel(app: App, store: Store, task_id: str, request_id: str) -> bool:
    """If this raises, calling it again finishes the work. A repeat with the same ``request_id`` wins again."""
    record = partial(record_as_revoked, app, store, why="cancelled")
    return _cancel(app, store, task_id, request_id, look_up(store, task_id), record)


def cancel_for_revoke(app: App, store: Store, task_id: str, *, terminate: bool) -> None:
    """Let a new call in at once. A worker records a lane's call, as the revoking process may lack its errbacks."""

    def leave_to_a_worker(lane: str, call: str, data: bytes) -> None:
        with suppress(MalformedHeader):
            store.run(free_limits(store, Parked.decode(data)))
        store.run(lane_calls.recorded(store, lane, call, task_id, worked=False))

    found = look_up(store, task_id)
    if _cancel(app, store, task_id, new_token(), found, leave_to_a_worker) or not found.lock:
        return
    # A body that is left to run to its end keeps its period, and so does one that has ended.
    if found.lock.mode != "period" or (terminate and not _has_run(app, None, task_id)):
        store.run(TaskLock(store, found.lock.key).mark_revoked(task_id))


def _cancel(app: App, store: Store, task_id: str, request_id: str, found: Whereabouts, record: Record) -> bool:
    claims = [claim.record for claim in found.claims if claim.record["id"] == task_id]
    if any(claim["state"] in BEGUN for claim in claims):
        return False
    if any(place and place.slot and place.slot.state in BEGUN for _, place in found.lanes):
        return False
    for entry, place in found.lanes:
        taken = store.run(lane_calls.cancel(store, entry, task_id, _stub_of(place.head) if place else b"", request_id))
        if isinstance(taken, tuple):
            publish(app, Lane(store, entry.lane), taken[1])
            record(entry.lane, entry.call, taken[0])
        if taken is not None:
            return bool(taken)
    task = claims[0]["task"] if claims else found.delayed.task if found.delayed else None
    if found.lock:
        is_over = found.lock.mode == "period" and _has_run(app, task, task_id)
        won = not is_over and _cancel_by_lock(store, found.lock, task_id, request_id)
    elif call := found.delayed:
        won = store.run(DelayedNote(store, task_id, call.call).cancel(request_id, max(call.eta - time(), 0)))
    else:
        won = False
    if not won:
        return False
    # Only its message says which steps follow it, so the worker that has or gets that message fails those.
    ignored = getattr(app.tasks.get(task or ""), "ignore_result", False)
    request = Context(id=task_id, task=task, ignore_result=ignored, delivery_info={})
    record_failure(app, request, TaskRevokedError("cancelled"), states.REVOKED)
    return True


def publish(app: App, lane: Lane, slots: list[Slot]) -> None:
    """Send the calls that an operator's change has let through."""
    with ExitStack() as stack:
        lane.store.run(send_slots(app, lane, slots, lambda: stack.enter_context(app.producer_or_acquire())))


def record_as_revoked(app: App, store: Store, lane: str, call: str, data: bytes, why: str) -> None:
    """For a call that has been taken out of its lane."""
    task_id = ""
    try:
        message = Parked.decode(data)
    except MalformedHeader as error:
        logger.warning("Removed a call from the lane %r without recording it: %s", lane, error)
    else:
        task_id = message.task_and_id()[1]
        try:
            store.run(revoke(app, store, message, why))
        except Exception:
            with suppress(LockableError):
                store.run(lane_calls.recorded(store, lane, call, task_id, worked=False))
            raise
    store.run(lane_calls.recorded(store, lane, call, task_id))


def _cancel_by_lock(store: Store, lock: LockEntry, task_id: str, request_id: str) -> bool:
    claim = Claim(lock.ticket, task_id, "", lock.mode)
    is_still_indexed = store.run(find_lock(store, task_id)) == lock  # or another request has cancelled it in its lane
    if not (is_still_indexed and store.run(TaskLease(store, lock.key, claim).cancel(request_id))):
        return False
    with suppress(LockableError):  # the call is cancelled either way
        store.run(TaskLock(store, lock.key).free(claim))
    return True


def _has_run(app: App, task: str | None, task_id: str) -> bool:
    """A period's claim outlasts its call, and a worker of version 0.1 does not take the call off the index."""
    return stored_state(app, Context(id=task_id, task=task)) in (states.SUCCESS, states.FAILURE)


def _stub_of(head: bytes) -> bytes:
    """A message that any worker finds expired, and so only frees its slot for. It has no lock and no later steps."""
    try:
        stub = Parked.decode(head)
        header = stub.header()
    except (MalformedHeader, NewerHeader):
        return head
    header.lock = header.joined = header.then = None
    stub.headers = {
        "task": header.task,
        "id": header.id,
        "expires": "2000-01-01T00:00:00+00:00",
        HEADER: header.encode(),
    }
    stub.content_type, stub.content_encoding, stub.body = "application/json", "utf-8", b"[[],{},{}]"
    return stub.encode()
