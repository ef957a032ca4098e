"""All that Redis knows of one task id, in two round trips: its indexes, and then what they lead to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from celery_lockable.errors import LockableError
from celery_lockable.store import Store, survey
from celery_lockable.store.call_notes import Delayed, LockEntry, find_delayed, find_lock
from celery_lockable.store.commands import Command, Reply
from celery_lockable.store.deliveries import count_starts
from celery_lockable.store.keys import LeaseSet
from celery_lockable.store.lane_calls import Entry, Place, find_in_lanes, known_in_lanes, place_of
from celery_lockable.store.scan import pages


class Whereabouts(NamedTuple):
    lock: LockEntry | None
    #: Every claim under that lock, other calls' too.
    claims: list[survey.Entry]
    delayed: Delayed | None
    starts: int
    #: The newest first. There are two if a retry has moved to another lane, and its first attempt still runs.
    lanes: list[tuple[Entry, Place | None]]
    #: The leases of each of the other sets that were asked for.
    also: list[list[survey.Entry]]


def look_up(store: Store, task_id: str, also: Sequence[LeaseSet] = ()) -> Whereabouts:
    commands: list[Command[Reply]] = [find_lock(store, task_id), find_delayed(store, task_id)]
    commands += count_starts(store, task_id), *find_in_lanes(store, task_id)
    replies = store.server.send_all(commands)
    errors = [reply for reply in replies if isinstance(reply, LockableError)]
    lock, delayed, starts, *found = (
        each.decode(None if isinstance(reply, LockableError) else reply)
        for each, reply in zip(commands, replies, strict=True)
    )
    entries: list[Entry] = sorted(filter(None, found), key=lambda entry: entry.parked_ms, reverse=True)
    if errors and not entries:  # a Cluster's node that is down does not matter if the call is in a lane on another
        raise errors[0]

    sets = _sets_of(store, lock) if lock else []
    if errors:
        sets, also = [], ()
    commands = [*(place_of(store, entry) for entry in entries), *map(survey.first_page, [*sets, *also])]
    answers = store.run_all(commands)
    leases = survey.read_lease_sets(store, [*sets, *also], answers[len(entries) :])
    claims = [claim for each in leases[: len(sets)] for claim in each]
    return Whereabouts(lock, claims, delayed, starts, list(zip(entries, answers, strict=False)), leases[len(sets) :])


def claims_of(store: Store, lock: LockEntry) -> list[survey.Entry]:
    return [claim for each in survey.read_lease_sets(store, _sets_of(store, lock)) for claim in each]


def known_ids(store: Store, task_ids: Iterable[str]) -> Iterator[str]:
    """Those that Redis may know. It takes one round trip for many ids, so revoking plain tasks stays quick."""
    for page in pages(task_ids):
        in_lanes = known_in_lanes(store, page)
        notes: list[Command[object]] = [find(store, each) for each in page for find in (find_lock, find_delayed)]
        answers = store.run_all([*notes, *in_lanes])
        known = {page[index // 2] for index in range(len(notes)) if answers[index]}
        known.update(*cast(list[list[str]], answers[len(notes) :]))
        yield from (task_id for task_id in page if task_id in known)


def _sets_of(store: Store, lock: LockEntry) -> list[LeaseSet]:
    """A period's lock does not follow its call, so a worker's claim is in a set of its own."""
    own = [store.keys.task_attempt(lock.ticket)] if lock.mode == "period" else []
    return [*own, store.keys.task_lock(lock.key)]
