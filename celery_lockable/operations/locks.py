"""Listing task locks, locks and semaphores, and releasing one by force."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from celery_lockable import runtime, values
from celery_lockable.compat.types import App
from celery_lockable.limits.call_notes import find_lock
from celery_lockable.operations import survey
from celery_lockable.operations.patterns import wildcard
from celery_lockable.store import Store
from celery_lockable.store.lease_sets import Entry
from celery_lockable.store.scan import pages
from celery_lockable.task_locks.claims import ttl_for_users

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LockInfo:
    """One holder of a task lock, a lock or a semaphore. Times are in seconds."""

    kind: str  #: "task", "lock", "semaphore" or "read-write"
    key: str
    task_name: str | None
    task_id: str | None
    state: str
    host: str  #: the machine and the process id
    age: float
    ttl: float  #: until it lapses, unless it is renewed
    alive: bool  #: a process has it, or had it less than a lease ago; otherwise it only waits for its time or a worker
    hold: str  #: differs for each hold, even if one thread takes the lock twice
    attempt: int | None = None  #: of a task lock's holder: 1, and one more for each retry. ``age`` covers them all.


def list_locks(app: App, pattern: str | None = None) -> Iterator[LockInfo]:
    """Each holder, in no order, of the keys that contain ``pattern`` or match it with ``*`` as the one wildcard.

    If ``pattern`` is the task id of a call with a task lock, it is the holders of that lock.
    """
    store, wanted = runtime.store_for(app), _matcher(pattern)
    lock = store.run(find_lock(store, str(pattern).strip())) if pattern else None
    names = [survey.Name("task", lock.key)] if lock else (it for it in survey.lock_names(store) if wanted(it.key))
    return (
        _info(store, name, entry)
        for page in pages(names)
        for name, entries in zip(page, survey.read_locks(store, page), strict=True)
        for entry in entries
        if _keeps_others_out(entry.record)
    )


def holders(app: App, key: str, *, kind: str = "task") -> list[LockInfo]:
    """The holders that :func:`release` would take the key from, including a "started" task that is still running."""
    store, name = runtime.store_for(app), _name(kind, key)
    return [_info(store, name, entry) for entry in survey.read_locks(store, [name])[0]]


def release(app: App, key: str, *, kind: str = "task", only: Iterable[LockInfo] | None = None) -> bool:
    """Take the key from its holders, and return whether any lost it. A live one runs on, and may overlap with the next.

    ``only`` is what :func:`holders` returned earlier. A holder that has come since then keeps the key.
    """
    name = _name(kind, key)
    chosen = holders(app, key, kind=kind) if only is None else list(only)
    if not (chosen and survey.evict(runtime.store_for(app), name, [holder.hold for holder in chosen])):
        return False
    logger.info("Released %r (%s) by force, from %s", name.key, name.kind, [holder.host for holder in chosen])
    return True


def _name(kind: str, key: str) -> survey.Name:
    return survey.Name(values.choice(kind, "kind", survey.KINDS), values.key(key, "the key"))


def _matcher(pattern: str | None) -> Callable[[str], object]:
    text = "" if pattern in (None, "") else values.key(pattern, "the pattern")
    matches = wildcard(text)
    return lambda key: text in key or matches(key)


def _keeps_others_out(record: dict[str, Any]) -> bool:
    """Whether a record counts as a holder. After ``task.unlock()``, new calls still wait for a "finished" run."""
    return bool(record.get("locks", True) or (record["mode"], record["state"]) == ("finished", "running"))


def _info(store: Store, name: survey.Name, entry: Entry) -> LockInfo:
    record = entry.record
    state, age = record.get("state", "held"), max(entry.read_at_ms - record.get("first", record["since"]), 0) / 1000
    alive = state not in ("queued", "period", "succeeded")
    task_name, task_id, ttl = record.get("task"), record.get("id"), ttl_for_users(store, entry.ttl)
    attempt = record.get("attempt", 1) if name.kind == "task" else None
    return LockInfo(*name, task_name, task_id, state, record["host"], age, ttl, alive, entry.hold, attempt)
