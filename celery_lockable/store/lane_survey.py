"""What operators read of lanes, and the emptying of one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.failures import translating_errors
from celery_lockable.store.keys import LANE_SHARDS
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


def all_lengths(store: Store) -> Iterator[Length]:
    """A lane in use has a slot or is paused, so the shards' indexes name them all, whatever else Redis holds."""
    for number in range(LANE_SHARDS):
        with translating_errors():
            slots = store.server.client.zscan_iter(store.keys.shard(number).due, count=500)
            names = {_lane_of(member) for member, _ in slots}
            marks = store.server.client.hkeys(store.keys.lane_tickets(number))
        names |= {_lane_of(mark) for mark in marks if mark.startswith(b"paused:")}
        for page in pages(names):
            yield from lengths(store, page)


def lengths(store: Store, names: Sequence[str]) -> list[Length]:
    """Of lanes in one shard."""
    replies = store.server.run(
        "lane/lengths", [key for it in map(store.keys.lane, names) for key in (it.waiting, it.calls)]
    )
    return [Length(name, count, max(ms, 0) / 1000) for name, (count, ms) in zip(names, replies, strict=True)]


def front(store: Store, name: str) -> Front:
    return Front(*store.server.run("lane/front", store.keys.lane(name), name, 0))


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
