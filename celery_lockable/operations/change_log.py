"""Keeps the progress and the outcome of each change that is made in the dashboard, so that any process can show it."""

from __future__ import annotations

import json
from dataclasses import dataclass

from celery_lockable.store import Store
from celery_lockable.store.commands import Command, Reply, optional_text
from celery_lockable.store.lease import millis

#: Seconds for which a record is kept. That is far longer than a form is valid, so no form can be used twice.
KEPT_FOR = 86400
_MOST_KEPT = 1000


@dataclass(frozen=True)
class ChangeRecord:
    """One change, as the process that makes it reports it. ``operations.changes.ChangeInfo`` explains the fields."""

    id: str
    token: str  #: tells that process from another that was given the same form
    title: str
    subject: str
    state: str = "running"
    outcome: str = ""
    count: int = 0


def write(store: Store, record: ChangeRecord) -> Command[bool]:
    """Store the record. Return False if another process has begun this change."""
    arguments = (record.id, json.dumps(vars(record)), millis(KEPT_FOR), _MOST_KEPT)
    return Command("changes/write", store.keys.changes, arguments, bool)


def read(store: Store, change_id: str = "", most: int = 1) -> Command[list[tuple[ChangeRecord, float, float]]]:
    """Read one change, or those last written. Each comes with the seconds since its first and its last write."""

    def decode(reply: Reply) -> list[tuple[ChangeRecord, float, float]]:
        found = []
        for fields in map(json.loads, reply[1:]):
            first, last = (max(reply[0] - fields.pop(name), 0) / 1000 for name in ("began_at", "written_at"))
            found.append((ChangeRecord(**fields), first, last))
        return found

    return Command("changes/read", store.keys.changes, (change_id, most), decode)


def last_tokens(store: Store) -> list[str | None]:
    """Return the tokens of the change that began last and of the one that ended last."""
    keys = store.keys.changes
    return list(map(optional_text, store.server.execute(("GET", keys.last_begun), ("GET", keys.last_ended))))
