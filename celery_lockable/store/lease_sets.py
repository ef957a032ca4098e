"""Reads the live leases of lease sets, for whoever only wants to look at them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Command


class Entry(NamedTuple):
    """One live lease."""

    token: str
    ttl: float
    record: dict[str, Any]
    read_at_ms: int

    @property
    def hold(self) -> str:
        """A name for this one hold. The token would not do, as calls that share a task id can share a token."""
        return f"{int(self.record['since'])}:{self.token}"


def read_lease_sets(store: Store, lease_sets: Sequence[tuple[str, ...]]) -> list[list[Entry]]:
    """Read each set's live leases. One round trip reads a page of every set, and most sets have only one."""
    found: list[dict[str, Entry]] = [{} for _ in lease_sets]
    cursors = dict.fromkeys(range(len(lease_sets)), "0")
    while cursors:
        commands = [Command("lease/list", lease_sets[index][:2], (at,), json.loads) for index, at in cursors.items()]
        pages, cursors = dict(zip(cursors, store.run_all(commands), strict=True)), {}
        for index, (cursor, now, *entries) in pages.items():
            found[index] |= {token: Entry(token, left / 1000, record, now) for token, left, record in entries}
            if cursor != "0":
                cursors[index] = cursor
    return [list(entries.values()) for entries in found]
