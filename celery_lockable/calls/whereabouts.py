"""Looks up what Redis knows of one task id, in two round trips: the id's indexes, and what they lead to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from celery_lockable.limits.call_notes import Delayed, LockEntry, find_delayed, find_lock, find_notes
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.store.commands import Command
from celery_lockable.store.keys import LeaseSet
from celery_lockable.store.lease_sets import Entry, read_lease_sets
from celery_lockable.store.scan import pages


class Whereabouts(NamedTuple):
    """What Redis knows of one task id outside the scheduler: its lock, and its delayed note."""

    lock: LockEntry | None
    #: Every claim under that lock, other calls' too.
    claims: list[Entry]
    delayed: Delayed | None


def look_up(store: Store, task_id: str) -> Whereabouts:
    commands: list[Command[Any]] = [find_lock(store, task_id), find_delayed(store, task_id)]
    lock, delayed = store.run_all(commands)
    return Whereabouts(lock, claims_of(store, lock) if lock else [], delayed)


def claims_of(store: Store, lock: LockEntry) -> list[Entry]:
    return [claim for each in read_lease_sets(store, lease_sets_of(store, lock)) for claim in each]


def known_ids(store: Store, task_ids: Iterable[str]) -> Iterator[str]:
    """Yield the ids that Redis may know. One round trip checks many ids, so revoking plain tasks stays quick."""
    for page in pages(task_ids):
        commands: list[Command[Any]] = [Scheduler(store).known_ids(page), *find_notes(store, page)]
        scheduled, *answers = store.run_all(commands)
        known = {*scheduled, *(page[index // 2] for index, flag in enumerate(chain(*answers)) if flag)}
        yield from (task_id for task_id in page if task_id in known)


def lease_sets_of(store: Store, lock: LockEntry) -> list[LeaseSet]:
    """Return the lease sets with the lock's claims. A period does not follow its call, so a worker's claim is apart."""
    own = [store.keys.task_attempt(lock.ticket)] if lock.mode == "period" else []
    return [*own, store.keys.task_lock(lock.key)]
