"""A short cut for a call whose key this process has just seen rejected. It rejects the call in half the time.

Redis still decides. If the lock has come free, the call goes on as any other, and has spent one more round trip.
"""

from __future__ import annotations

from time import monotonic

from celery_lockable.limits.protocol import Duplicate
from celery_lockable.store import Store
from celery_lockable.store.server import Server
from celery_lockable.task_locks.claims import TaskLock

_MOST_KEYS = 1000
_SECONDS = 1.0

#: Until when each key counts as just rejected.
_until: dict[tuple[Server, str], float] = {}


def note(store: Store, duplicate: Duplicate) -> None:
    """Remember, for up to a second, that this key was rejected."""
    if len(_until) >= _MOST_KEYS:
        _until.clear()
    if duplicate.holder.stored_for < _SECONDS:  # only the full check notices a holder that the scheduler has lost
        _until[store.server, duplicate.key] = monotonic() + min(duplicate.holder.ttl, _SECONDS)


def check(store: Store, key: str) -> Duplicate | None:
    """If the key was just rejected, ask Redis again. None means that the call must be sent in the usual way."""
    if _until.pop((store.server, key), 0) < monotonic():
        return None
    command = TaskLock(store, key).reject()
    holder = command.decode(store.server.send(command))
    return holder and Duplicate(key, holder)
