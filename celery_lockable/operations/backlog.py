"""Listing the calls that wait in a lane, or for a run limit."""

from __future__ import annotations

from collections.abc import Iterator

from celery_lockable import runtime, values
from celery_lockable.compat.types import App
from celery_lockable.operations import reasons
from celery_lockable.operations.calls import CallInfo
from celery_lockable.operations.lanes import lane
from celery_lockable.operations.limits import KINDS as LIMIT_KINDS
from celery_lockable.operations.limits import groups_that_need
from celery_lockable.scheduler import scheduler_survey
from celery_lockable.store import Store

KINDS = ("lane", *LIMIT_KINDS)
#: How many of a run limit's calls can be listed. They come from many groups, and all earlier ones must be read.
MOST_LISTED = 1000
_PAGE = 200


def waiting(app: App, key: str, *, offset: int = 0, limit: int = 100, kind: str = "lane") -> list[CallInfo]:
    """List a lane's parked calls, in order. With another ``kind``, list among the first 1,000 at that run limit."""
    offset, limit = values.count(offset, "offset", least=0), values.count(limit, "limit")
    store, kind = runtime.store_for(app), values.choice(kind, "kind", KINDS)
    if kind == "lane":
        return list(_parked_calls(store, lane(app, key).key, offset, offset + limit))
    groups = groups_that_need(store, kind, values.key(key, "the name"))
    (calls,) = scheduler_survey.first_waiting(store, [groups], offset, min(offset + limit, MOST_LISTED))
    return [
        CallInfo(call.task_id, call.task, *reasons.in_group(call, position, []), call.lane, call.since, position)
        for position, call in enumerate(calls, offset + 1)
    ]


def _parked_calls(store: Store, name: str, start: int, stop: int) -> Iterator[CallInfo]:
    for offset in range(start, stop, _PAGE):
        view = store.run(
            scheduler_survey.read_lane(store, name, slots=5, offset=offset, parked=min(stop - offset, _PAGE))
        )
        for position, call in enumerate(view.parked, offset + 1):
            why, ahead = reasons.parked(call, position, view.slots), [other.task_id for other in view.slots]
            yield CallInfo(call.task_id, call.task, *why, name, call.since, position, ahead, error=call.error)
        if offset + _PAGE >= view.length.waiting:
            return
