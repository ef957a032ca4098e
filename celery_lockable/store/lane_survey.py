"""What operators read of lanes, and the emptying of one."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.keys import LANE_SHARDS
from celery_lockable.store.lanes import Lane
from celery_lockable.store.scan import pages

_PURGE_CALLS = 100
_PURGE_BYTES = 1_000_000


class Length(NamedTuple):
    lane: str
    waiting: int
    oldest_wait: float


class Front(NamedTuple):
    """A lane's slots. The last three fields describe the oldest."""

    used: int
    limit: int
    paused: int
    state: bytes = b""
    host: bytes = b""
    message: bytes = b""  # without its body


class Slot(NamedTuple):
    state: bytes
    host: bytes
    age_ms: int
    message: bytes  # without its body


def all_lengths(store: Store) -> Iterator[Length]:
    """Two shards are read at a time, so that Redis measures one page while we prepare another."""

    def of_shard(number: int) -> list[Length]:
        return [length for page in pages(_names(store, number)) for length in lengths(store, page)]

    with ThreadPoolExecutor(2, "lockable-lanes") as threads:
        yield from chain.from_iterable(threads.map(of_shard, range(LANE_SHARDS)))


def _names(store: Store, shard: int) -> set[str]:
    """A lane in use has a slot or is paused, so the shard's indexes name them all, whatever else Redis holds."""
    (marks,) = store.server.execute(("HKEYS", store.keys.lane_tickets(shard)))
    names, cursor = {_lane_of(mark) for mark in marks if mark.startswith(b"paused:")}, "0"
    while True:
        cursor, *page = json.loads(store.server.run("lane/names", [store.keys.shard(shard).due], cursor))
        names.update(page)
        if cursor == "0":
            return names


def lengths(store: Store, names: Sequence[str]) -> list[Length]:
    """Of lanes in one shard."""
    keys = [key for it in map(store.keys.lane, names) for key in (it.waiting, it.calls)]
    replies = json.loads(store.server.run("lane/lengths", keys))
    return [Length(name, count, ms / 1000) for name, (count, ms) in zip(names, replies, strict=True)]


def fronts(store: Store, names: Iterable[str]) -> Iterator[Front]:
    for page in pages(names):
        yield from store.run_all([Lane(store, name).command("lane/front", lambda it: Front(*it)) for name in page])


def slots(store: Store, name: str) -> list[Slot]:
    return store.run(Lane(store, name).command("lane/slots", lambda reply: [Slot(*it) for it in reply]))


def sleepers(store: Store, kind: str, name: str, first: int, most: int) -> tuple[int, list[tuple[bytes, bytes]]]:
    """How many calls sleep in their slots for a run limit, and the note and arrival of some."""
    line = store.keys.call_line(store.keys.limit(kind, name))
    count, page = store.server.run("limits/sleepers", [line.calls, line.notes], first, most)
    return count, page


def unrecorded(store: Store) -> Counter[str]:
    """By lane, the calls that a purge has removed and not yet recorded."""
    commands = [("HKEYS", store.keys.purged(store.keys.shard(number))) for number in range(LANE_SHARDS)]
    return Counter(_lane_of(field) for fields in store.server.execute(*commands) for field in fields)


def drain(store: Store, name: str) -> Iterator[tuple[str, bytes]]:
    """The name and message of each call that waits now, and of any that an interrupted purge or cancel left.

    Redis keeps each until ``lane_calls.recorded``, so one that the caller did not finish with comes again.
    """
    server, keys = store.server, store.keys.lane(name)
    purged, cutoff, moved = store.keys.purged(keys), "", True
    while moved:
        cutoff, moved = server.run("lane/purge", (*keys, purged), name, 0, cutoff, _PURGE_CALLS, _PURGE_BYTES)
        for field in server.execute(("HKEYS", purged))[0]:
            if _lane_of(field) == name and (message := server.execute(("HGET", purged, field))[0]):
                yield field.decode().partition(":")[0], message


def _lane_of(member: bytes) -> str:
    return member.decode().partition(":")[2]
