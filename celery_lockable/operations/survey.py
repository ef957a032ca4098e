"""Reads locks and serial queues for operators, and makes the few changes that operators ask for by hand."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from celery_lockable.locks.semaphores import READ_WRITE
from celery_lockable.serial.owners import Member
from celery_lockable.store import Store
from celery_lockable.store.lease import process_name
from celery_lockable.store.lease_sets import Entry, read_lease_sets
from celery_lockable.store.scan import scan

KINDS = ("task", "lock", "semaphore", READ_WRITE)
_CALL_AFTER_HOST = re.compile(r' \[".*"\]$')


class Name(NamedTuple):
    """Identifies a lock: one of ``KINDS``, and the name that the user knows it by."""

    kind: str
    key: str


def lock_names(store: Store) -> Iterator[Name]:
    start, end = store.keys.root + "{", "}:leases"
    for found in scan(store.server, start, end):
        name = found.removeprefix(store.keys.limits_root + "{").removeprefix(start)
        kind, _, key = name[: -len(end)].partition(":")
        if kind in KINDS:
            yield Name(kind, key)


def read_locks(store: Store, names: Sequence[Name]) -> list[list[Entry]]:
    keys = store.keys
    found = read_lease_sets(
        store, [keys.task_lock(key) if kind == "task" else keys.semaphore(kind, key, "") for kind, key in names]
    )
    for record in (entry.record for entries in found for entry in entries):
        if call := _CALL_AFTER_HOST.search(record["host"]):  # see PermitRequest
            record["host"], (record["task"], record["id"]) = record["host"][: call.start()], json.loads(call[0])
    return found


@dataclass(frozen=True)
class RepeatingCall:
    """A call that keeps killing its worker or being requeued."""

    task_name: str
    task_id: str
    deliveries: int


def read_repeating(store: Store) -> list[RepeatingCall]:
    records = [entry.record for entry in read_lease_sets(store, [store.keys.repeating])[0]]
    return [RepeatingCall(record["task"], record["id"], record["starts"]) for record in records]


def evict(store: Store, name: Name, holds: Sequence[str]) -> bool:
    """End these holds in their holders' stead, and return whether any still stood. No other hold is touched."""
    if name.kind == "task":
        return bool(store.server.run("task_lock/evict", store.keys.task_lock(name.key), *holds))
    released = [
        store.server.run("semaphore/release", store.keys.semaphore(*name, token), f"{token} 1 {process_name()}")
        for token in (hold.partition(":")[2] for hold in holds)
    ]
    return any(released)


def read_workers(store: Store) -> list[Member]:
    """Return the workers that serve serial queues. Unlike a worker's own reading, this does not join the roster."""
    return [Member.from_record(entry.record) for entry in read_lease_sets(store, [store.keys.serial])[0]]


def read_paused(store: Store) -> set[str]:
    return {queue.decode() for queue in store.server.execute(("SMEMBERS", store.keys.serial.paused))[0]}


def set_paused(store: Store, queue: str, paused: bool) -> bool:
    arguments = ("SADD" if paused else "SREM", queue, store.keys.serial_channel)
    return bool(store.server.run("serial/pause", [store.keys.serial.paused], *arguments))
