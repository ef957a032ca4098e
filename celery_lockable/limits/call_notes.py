"""Commands for the notes that are kept under a task id, and say where that call is."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Command
from celery_lockable.store.lease import millis
from celery_lockable.store.scan import scan

#: How long Redis remembers a cancelled call whose message reaches no worker.
CANCELLED_SECONDS = 365 * 86400


class Delayed(NamedTuple):
    """A call that will join its lane when it is due. The times are Unix times."""

    call: str  # a name that all copies of its message share
    task: str
    lane: str
    eta: float
    since: float
    host: str
    broker: str = ""  # the name under which that worker checks in
    has_lane: bool = True  # if not, `lane` is the name of its first run limit or of its task


class DelayedNote:
    """The note of a call that a worker keeps unacknowledged until its ETA. Nothing else can find or cancel it."""

    def __init__(self, store: Store, task_id: str, call: str) -> None:
        self._call, self._keys = call, (key := store.keys.call_delayed(task_id), f"{key}:cancelled:{call}")

    def put(self, call: Delayed, seconds: float) -> Command[bool]:
        """Write the note. If the call has been cancelled, write nothing and return True."""
        return Command("delayed/note", self._keys, (json.dumps(call), millis(seconds)), bool)

    def take(self, remember_for: float = 0) -> Command[bool]:
        """Remove the note, as the call is due or over. Return True if the call has been cancelled."""
        return Command("delayed/take", self._keys, (self._call, remember_for and millis(remember_for)), bool)

    def cancel(self, request_id: str, seconds_to_eta: float) -> Command[bool]:
        arguments = (self._call, request_id, millis(seconds_to_eta + CANCELLED_SECONDS))
        return Command("delayed/cancel", self._keys, arguments, bool)


def find_delayed(store: Store, task_id: str) -> Command[Delayed | None]:
    key = store.keys.call_delayed(task_id)
    return Command("call/read", [key], (), lambda text: Delayed(*json.loads(text)) if text else None)


def all_delayed(store: Store) -> Iterator[tuple[str, Delayed]]:
    """Yield each call that a worker keeps until its ETA, with its task id. This walks all of Redis's keys."""
    start, end = store.keys.call_delayed("\0").split("\0")
    for key in scan(store.server, start, end):
        task_id = key[len(start) : -len(end)]
        if ":cancelled:" not in task_id and (call := store.run(find_delayed(store, task_id))):
            yield task_id, call


def find_notes(store: Store, task_ids: Sequence[str]) -> list[Command[list[int]]]:
    """Ask which ids have notes. Each id gets two flags: for a lock, and for a delayed call.

    On a Cluster each key needs a command of its own.
    """
    keys = [key(each) for each in task_ids for key in (store.keys.call_lock, store.keys.call_delayed)]
    is_apart = store.server.is_named_as_a_cluster()
    return [Command("call/exist", part, (), list) for part in ([[it] for it in keys] if is_apart else [keys])]
