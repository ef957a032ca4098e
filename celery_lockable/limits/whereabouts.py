"""All that Redis's indexes say of one task id. Reading it takes one round trip."""

from __future__ import annotations

from typing import NamedTuple, cast

from celery_lockable.store import Store
from celery_lockable.store.call_notes import Delayed, DelayedNote, LockEntry, find_lock
from celery_lockable.store.commands import Command
from celery_lockable.store.deliveries import count_starts
from celery_lockable.store.lane_calls import Entry, find_in_lanes


class Whereabouts(NamedTuple):
    lock: LockEntry | None
    delayed: Delayed | None
    starts: int
    #: The newest first. There are two if a retry has moved to another lane, and its first attempt still runs.
    lanes: list[Entry]


def look_up(store: Store, task_id: str) -> Whereabouts:
    commands: list[Command[object]] = [find_lock(store, task_id), DelayedNote(store, task_id).read()]
    lock, delayed, starts, *found = store.run_all(
        [*commands, count_starts(store, task_id), *find_in_lanes(store, task_id)]
    )
    lanes = sorted((it for it in found if isinstance(it, Entry)), key=lambda it: it.parked_ms, reverse=True)
    return Whereabouts(cast(LockEntry | None, lock), cast(Delayed | None, delayed), cast(int, starts), lanes)
