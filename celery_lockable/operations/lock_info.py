"""Lists the holders of task locks, locks and semaphores, and takes a lock from them by force."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from celery_lockable import runtime, values
from celery_lockable.compat.types import App
from celery_lockable.locks.semaphores import READ_WRITE
from celery_lockable.operations.patterns import matches
from celery_lockable.store import Store
from celery_lockable.store.lease import process_name
from celery_lockable.store.lease_sets import read_lease_sets
from celery_lockable.store.scan import pages, scan
from celery_lockable.task_locks.claims import find_lock, ttl_for_users

logger = logging.getLogger(__name__)

LOCK_KINDS = ("task", "lock", "semaphore", READ_WRITE)
#: A permit that a task's body has taken has that task's name and id after its host: see ``PermitRequest``.
_CALL_AFTER_HOST = re.compile(r' \[".*"\]$')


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
    """Yield each holder, in no order, of the keys that contain ``pattern`` or match it with ``*`` as the one wildcard.

    If ``pattern`` is the task id of a call with a task lock, yield the holders of that lock.
    """
    store, wanted = runtime.store_for(app), "" if pattern in (None, "") else values.key(pattern, "the pattern")
    lock = store.run(find_lock(store, wanted.strip())) if wanted else None
    found = ((kind, key) for kind, key in _all_locks(store) if wanted in key or matches(wanted, key))
    locks = [("task", lock.key)] if lock else found
    return (holder for page in pages(locks) for holder in read_holders(store, page, also_unlocked=False))


def holders(app: App, key: str, *, kind: str = "task") -> list[LockInfo]:
    """List the holders that :func:`release` would take the key from, including a "started" task that still runs."""
    lock = values.choice(kind, "kind", LOCK_KINDS), values.key(key, "the key")
    return list(read_holders(runtime.store_for(app), [lock]))


def release(app: App, key: str, *, kind: str = "task", only: Iterable[LockInfo] | None = None) -> bool:
    """Take the key from its holders, and return whether any lost it. A live one runs on, and may overlap with the next.

    ``only`` is what :func:`holders` returned earlier. A holder that has come since then keeps the key.
    """
    kind, key = values.choice(kind, "kind", LOCK_KINDS), values.key(key, "the key")
    chosen = holders(app, key, kind=kind) if only is None else list(only)
    if not (chosen and _evict(runtime.store_for(app), kind, key, [holder.hold for holder in chosen])):
        return False
    logger.info("Released %r (%s) by force, from %s", key, kind, [holder.host for holder in chosen])
    return True


def read_holders(store: Store, locks: Sequence[tuple[str, str]], *, also_unlocked: bool = True) -> Iterator[LockInfo]:
    """Yield the holders of each kind and key. ``also_unlocked`` includes the calls that keep nobody out any more."""
    sets = [store.keys.task_lock(key) if kind == "task" else store.keys.semaphore(kind, key, "") for kind, key in locks]
    for (kind, key), entries in zip(locks, read_lease_sets(store, sets), strict=True):
        for entry in entries:
            if not (also_unlocked or _keeps_others_out(entry.record)):
                continue
            record, state = entry.record, entry.record.get("state", "held")
            task, task_id, host = record.get("task"), record.get("id"), record["host"]
            if call := _CALL_AFTER_HOST.search(host):
                host, (task, task_id) = host[: call.start()], json.loads(call[0])
            age = max(entry.read_at_ms - record.get("first", record["since"]), 0) / 1000
            ttl, alive = ttl_for_users(store, entry.ttl), state not in ("queued", "period", "succeeded")
            attempt = record.get("attempt", 1) if kind == "task" else None
            yield LockInfo(kind, key, task, task_id, state, host, age, ttl, alive, entry.hold, attempt)


def _keeps_others_out(record: dict[str, Any]) -> bool:
    """Whether a record counts as a holder. After ``task.unlock()``, new calls still wait for a "finished" run."""
    return bool(record.get("locks", True) or (record["mode"], record["state"]) == ("finished", "running"))


def _all_locks(store: Store) -> Iterator[tuple[str, str]]:
    """Scan Redis for the kind and the key of every lock."""
    start, end = store.keys.root + "{", "}:leases"
    for found in scan(store.server, start, end):
        name = found.removeprefix(store.keys.limits_root + "{").removeprefix(start)
        kind, _, key = name[: -len(end)].partition(":")
        if kind in LOCK_KINDS:
            yield kind, key


def _evict(store: Store, kind: str, key: str, holds: Sequence[str]) -> bool:
    """End these holds in their holders' stead, and return whether any still stood. No other hold is touched."""
    if kind == "task":
        return bool(store.server.run("task_lock/evict", store.keys.task_lock(key), *holds))
    released = [
        store.server.run("semaphore/release", store.keys.semaphore(kind, key, token), f"{token} 1 {process_name()}")
        for token in (hold.partition(":")[2] for hold in holds)
    ]
    return any(released)
