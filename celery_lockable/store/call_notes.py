"""Keys that are named by a task id, and say where that call is."""

from __future__ import annotations

import json
from collections.abc import Sequence
from json.encoder import encode_basestring as _quote
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Command, ignore
from celery_lockable.store.lease import millis

#: How long Redis remembers a cancelled call whose message reaches no worker.
CANCELLED_SECONDS = 365 * 86400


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
        return Command("call/note", [self.key], (self.entry, millis(seconds)), ignore)

    def forget(self) -> Command[None]:
        return Command("call/forget", [self.key], (self.entry,), ignore)


def find_lock(store: Store, task_id: str) -> Command[LockEntry | None]:
    key = store.keys.call_lock(task_id)
    return Command("call/read", [key], (), lambda text: LockEntry(*json.loads(text)) if text else None)


def note_replaced(store: Store, task_id: str) -> Command[None]:
    return Command("call/note", [store.keys.call_replaced(task_id)], (1, millis(store.settings.queued_period)), ignore)


def is_replaced(store: Store, task_id: str) -> Command[bool]:
    return Command("call/read", [store.keys.call_replaced(task_id)], (), bool)


class Delayed(NamedTuple):
    """A call that will join its lane when it is due. The times are Unix times."""

    call: str  # a name that all copies of its message share
    task: str
    lane: str
    eta: float
    since: float
    host: str
    broker: str = ""  # the name under which that worker checks in


class DelayedNote:
    """A worker keeps such a call unacknowledged, so only this note lets anyone find it or cancel it."""

    def __init__(self, store: Store, task_id: str, call: str) -> None:
        self._call, self._keys = call, (key := store.keys.call_delayed(task_id), f"{key}:cancelled:{call}")

    def put(self, call: Delayed, seconds: float) -> Command[bool]:
        """Return True, and note nothing, if the call has been cancelled."""
        return Command("delayed/note", self._keys, (json.dumps(call), millis(seconds)), bool)

    def take(self, remember_for: float = 0) -> Command[bool]:
        """The call is due, or is over. Return True if it has been cancelled."""
        return Command("delayed/take", self._keys, (self._call, remember_for and millis(remember_for)), bool)

    def cancel(self, request_id: str, seconds_to_eta: float) -> Command[bool]:
        arguments = (self._call, request_id, millis(seconds_to_eta + CANCELLED_SECONDS))
        return Command("delayed/cancel", self._keys, arguments, bool)


def find_delayed(store: Store, task_id: str) -> Command[Delayed | None]:
    key = store.keys.call_delayed(task_id)
    return Command("call/read", [key], (), lambda text: Delayed(*json.loads(text)) if text else None)


def find_notes(store: Store, task_ids: Sequence[str]) -> list[Command[list[int]]]:
    """Their replies have two flags for each id: for a lock, and for a delayed call. On a Cluster each key is apart."""
    keys = [key(each) for each in task_ids for key in (store.keys.call_lock, store.keys.call_delayed)]
    is_apart = store.server.is_named_as_a_cluster()
    return [Command("call/exist", part, (), list) for part in ([[it] for it in keys] if is_apart else [keys])]
