"""What operators read of locks and serial queues, and the few changes that they make by hand."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Command, Reply
from celery_lockable.store.lease import process_name
from celery_lockable.store.owners import Member
from celery_lockable.store.scan import scan

KINDS = ("task", "lock", "semaphore")


class Name(NamedTuple):
    kind: str
    key: str


class Entry(NamedTuple):
    """One live lease."""

    token: str
    ttl: float
    record: dict[str, Any]
    read_at_ms: int


def lock_names(store: Store) -> Iterator[Name]:
    start, end = store.keys.root + "{", "}:leases"
    for found in scan(store.server, start, end):
        kind, _, key = found[len(start) : -len(end)].partition(":")
        if kind in KINDS:
            yield Name(kind, key)


def read_locks(store: Store, names: Sequence[Name]) -> list[list[Entry]]:
    keys = store.keys
    return read_lease_sets(
        store, [keys.task_lock(key) if kind == "task" else keys.semaphore(kind, key, "") for kind, key in names]
    )


@dataclass(frozen=True)
class RepeatingCall:
    """A call that keeps killing its worker or being requeued."""

    task_name: str
    task_id: str
    deliveries: int


def read_repeating(store: Store) -> list[RepeatingCall]:
    records = [entry.record for entry in read_lease_sets(store, [store.keys.repeating])[0]]
    return [RepeatingCall(record["task"], record["id"], record["starts"]) for record in records]


def evict_holder(store: Store, name: Name, token: str) -> bool:
    """Release a permit of a lock or semaphore in its holder's stead, which also wakes the next waiter."""
    keys = store.keys.semaphore(*name, token)
    return bool(store.server.run("semaphore/release", keys, f"{token} 1 {process_name()}"))


def read_workers(store: Store) -> list[Member]:
    """Those that serve serial queues. Unlike a worker's own reading, this one does not join the roster."""
    return [
        Member.decode(json.dumps(entry.record).encode()) for entry in read_lease_sets(store, [store.keys.serial])[0]
    ]


def read_paused(store: Store) -> set[str]:
    return {queue.decode() for queue in store.server.execute(("SMEMBERS", store.keys.serial.paused))[0]}


def set_paused(store: Store, queue: str, paused: bool) -> bool:
    arguments = ("SADD" if paused else "SREM", queue, store.keys.serial_channel)
    return bool(store.server.run("serial/pause", [store.keys.serial.paused], *arguments))


def read_lease_sets(store: Store, lease_sets: Sequence[tuple[str, ...]]) -> list[list[Entry]]:
    found: list[dict[str, Entry]] = [{} for _ in lease_sets]
    cursors = dict.fromkeys(range(len(lease_sets)), "0")
    while cursors:
        pages = [Command("lease/list", lease_sets[index][:2], (at,), json.loads) for index, at in cursors.items()]
        for index, reply in zip(list(cursors), store.run_all(pages), strict=True):
            cursors[index], now, *entries = reply
            found[index] |= {token: Entry(token, left / 1000, record, now) for token, left, record in entries}
        cursors = {index: cursor for index, cursor in cursors.items() if cursor != "0"}
    return [list(entries.values()) for entries in found]


def first_page(lease_set: tuple[str, ...]) -> Command[Reply]:
    return Command("lease/list", lease_set[:2], ("0",), json.loads)


def read_rest(store: Store, lease_set: tuple[str, ...], page: Reply) -> list[Entry]:
    """A lease set's entries, given its first page. That is usually all of it."""
    cursor, now, *entries = page
    if cursor != "0":
        return read_lease_sets(store, [lease_set])[0]
    return [Entry(token, left / 1000, record, now) for token, left, record in entries]
