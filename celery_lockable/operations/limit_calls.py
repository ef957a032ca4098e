"""Listing the calls that wait for one run limit."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from celery_lockable import runtime
from celery_lockable.compat.types import App
from celery_lockable.operations.calls import waiting
from celery_lockable.store import lane_survey


class LimitedCall(NamedTuple):
    task_name: str | None
    task_id: str
    since: float | None  #: a Unix time
    lane: str | None  #: None if it is in the limit's own line


def waiting_for(app: App, kind: str, name: str, lanes: Iterable[str], offset: int, limit: int) -> list[LimitedCall]:
    """A page of the calls that sleep in the limit's own line, followed by those parked in each of its ``lanes``."""
    store = runtime.store_for(app)
    length, sleepers = lane_survey.sleepers(store, kind, name, offset, limit)
    notes = ((json.loads(note), float(micros) / 1e6) for note, micros in sleepers)
    found = [LimitedCall(note["task"], note["id"], since, None) for note, since in notes]
    for lane in lanes:
        if len(found) >= limit:
            break
        offset = max(offset - length, 0)
        if offset < (length := lane_survey.lengths(store, [lane])[0].waiting):
            parked = waiting(app, lane, offset=offset, limit=limit - len(found))
            found += [LimitedCall(it.task_name, it.task_id, it.since, lane) for it in parked]
    return found
