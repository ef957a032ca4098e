"""Keys that are named by a task id, and say where that call is."""

from __future__ import annotations

import json
from json.encoder import encode_basestring as _quote
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Command, ignore
from celery_lockable.store.lease import DEDUP_SECONDS, millis


class LockEntry(NamedTuple):
    ticket: str
    mode: str
    key: str


class LockIndex:
    """From a task id to its task lock. The lock's own scripts keep it, except on a Cluster, where it ``is_apart``."""

    def __init__(self, store: Store, task_id: str, entry: LockEntry) -> None:
        self._store, self.key = store, store.keys.call_lock(task_id)
        self.entry = f'[{_quote(entry.ticket)},"{entry.mode}",{_quote(entry.key)}]'

    @property
    def is_apart(self) -> bool:
        """Ask it only after a command has been sent."""
        return self._store.server.is_cluster

    def note(self, seconds: float) -> Command[None]:
        return Command("call/note", [self.key], (self.entry, millis(seconds)), ignore, needs_reply=False)

    def forget(self) -> Command[None]:
        return Command("call/forget", [self.key], (self.entry,), ignore, needs_reply=False)


def find_lock(store: Store, task_id: str) -> Command[LockEntry | None]:
    key = store.keys.call_lock(task_id)
    return Command("call/read", [key], (), lambda text: LockEntry(*json.loads(text)) if text else None)


class Delayed(NamedTuple):
    """A call that will join its lane when it is due. The times are Unix times."""

    task: str
    lane: str
    eta: float
    since: float
    host: str


class DelayedNote:
    """A worker keeps such a call unacknowledged, so only this note lets anyone find it or cancel it."""

    def __init__(self, store: Store, task_id: str) -> None:
        self._keys = [store.keys.call_delayed(task_id)]

    def put(self, call: Delayed, seconds: float) -> Command[bool]:
        """Return True, and note nothing, if the call has been cancelled."""
        return Command("call/note", self._keys, (json.dumps(call), millis(seconds)), bool)

    def take(self) -> Command[bool]:
        """The call is due, so it can no longer be cancelled here. Return True if it has been."""
        return Command("call/forget", self._keys, ("[",), bool)

    def remove(self) -> Command[None]:
        return Command("call/forget", self._keys, ("",), ignore)

    def read(self) -> Command[Delayed | None]:
        return Command(
            "call/read", self._keys, (), lambda it: Delayed(*json.loads(it)) if it and it[:1] == b"[" else None
        )

    def cancel(self, call: Delayed, request_id: str, seconds: float) -> Command[bool]:
        return Command("call/cancel", self._keys, (json.dumps(call), request_id, millis(seconds + DEDUP_SECONDS)), bool)
