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
    state: bytes = b""
    host: bytes = b""
    message: bytes = b""  # without its body


def all_lengths(store: Store) -> Iterator[Length]:
    """A lane in use has a slot, so the shards' indexes name them all, whatever else Redis holds."""
    for number in range(LANE_SHARDS):
        with translating_errors():
            slots = store.server.client.zscan_iter(store.keys.shard(number).due, count=500)
            names = {_lane_of(member) for member, _ in slots}
        for page in pages(names):
            yield from lengths(store, page)


def lengths(store: Store, names: Sequence[str]) -> list[Length]:
    """Of lanes in one shard."""
    replies = store.server.run("lane/lengths", [store.keys.lane(name).waiting for name in names])
    return [Length(name, count, max(ms, 0) / 1000) for name, (count, ms) in zip(names, replies, strict=True)]


def front(store: Store, name: str) -> Front:
    return Front(*store.server.run("lane/front", store.keys.lane(name), name, 0))


def unrecorded(store: Store) -> Counter[str]:
    """By lane, the calls that a purge has removed and not yet recorded."""
    commands = [("HKEYS", store.keys.purged(store.keys.shard(number))) for number in range(LANE_SHARDS)]
    return Counter(_lane_of(field) for fields in store.server.execute(*commands) for field in fields)


def drain(store: Store, name: str) -> Iterator[bytes]:
    """The messages of the calls that wait now, and of any that an interrupted purge left.

    Redis forgets each only when the next is asked for, so one that the caller did not finish with comes again.
    """
    server, keys = store.server, store.keys.lane(name)
    purged, cutoff, moved = store.keys.purged(keys), "", True
    while moved:
        cutoff, moved = server.run("lane/purge", (*keys, purged), name, 0, cutoff, _PURGE_CALLS, _PURGE_BYTES)
        for field in server.execute(("HKEYS", purged))[0]:
            if _lane_of(field) == name and (message := server.execute(("HGET", purged, field))[0]):
                yield message
                server.execute(("HDEL", purged, field))


def _lane_of(member: bytes) -> str:
    return member.decode().partition(":")[2]
