"""Looks up what Redis knows of one task id, in two round trips: the id's indexes, and what they lead to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from celery_lockable.limits.call_notes import Delayed, LockEntry, find_delayed, find_lock, find_notes
from celery_lockable.limits.delivery_counts import count_starts
from celery_lockable.scheduler import Scheduler, failed_calls
from celery_lockable.scheduler.failed_calls import KeptCall
from celery_lockable.scheduler.scheduler_survey import CallView, find_call
from celery_lockable.store import Store
from celery_lockable.store.commands import Command
from celery_lockable.store.keys import LeaseSet
from celery_lockable.store.lease_sets import Entry, read_lease_sets
from celery_lockable.store.scan import pages


class Whereabouts(NamedTuple):
    """What Redis knows of one task id: its scheduled call, its lock, its delayed note and its count of starts."""

    #: The scheduler's call and the failed call that is kept, if those were asked for.
    call: CallView | None
    kept: KeptCall | None
    lock: LockEntry | None
    #: Every claim under that lock, other calls' too.
    claims: list[Entry]
    delayed: Delayed | None
    starts: int
    #: The leases of each of the other sets that were asked for.
    also: list[list[Entry]]


def look_up(store: Store, task_id: str, also: Sequence[LeaseSet] = (), *, with_call: bool = False) -> Whereabouts:
    commands: list[Command[Any]] = [find(store, task_id) for find in (find_lock, find_delayed, count_starts)]
    commands += [find_call(store, task_id), failed_calls.find(store, task_id)] if with_call else []
    lock, delayed, starts, *more = store.run_all(commands)
    call, kept = more or (None, None)
    sets = _sets_of(store, lock) if lock else []
    leases = read_lease_sets(store, [*sets, *also])
    claims = [claim for each in leases[: len(sets)] for claim in each]
    return Whereabouts(call, kept, lock, claims, delayed, starts, leases[len(sets) :])


def claims_of(store: Store, lock: LockEntry) -> list[Entry]:
    return [claim for each in read_lease_sets(store, _sets_of(store, lock)) for claim in each]


def known_ids(store: Store, task_ids: Iterable[str]) -> Iterator[str]:
    """Yield the ids that Redis may know. One round trip checks many ids, so revoking plain tasks stays quick."""
    for page in pages(task_ids):
        commands: list[Command[Any]] = [Scheduler(store).known_ids(page), *find_notes(store, page)]
        scheduled, *answers = store.run_all(commands)
        known = {*scheduled, *(page[index // 2] for index, flag in enumerate(chain(*answers)) if flag)}
        yield from (task_id for task_id in page if task_id in known)


def _sets_of(store: Store, lock: LockEntry) -> list[LeaseSet]:
    """Return the lease sets with the lock's claims. A period does not follow its call, so a worker's claim is apart."""
    own = [store.keys.task_attempt(lock.ticket)] if lock.mode == "period" else []
    return [*own, store.keys.task_lock(lock.key)]
