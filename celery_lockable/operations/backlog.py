"""Listing and purging the calls that wait in a lane, or for a run limit."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator

from celery_lockable import runtime, values
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.limits.cancel import cancel
from celery_lockable.operations import reasons
from celery_lockable.operations.calls import CallInfo
from celery_lockable.operations.lanes import lane, purge_lane
from celery_lockable.operations.limits import KINDS as LIMIT_KINDS
from celery_lockable.operations.limits import groups_that_need, title_of
from celery_lockable.store import Store, scheduler_survey
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import new_token

logger = logging.getLogger(__name__)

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


@closing_connections()
def purge(app: App, key: str, *, on_progress: Callable[[int], object] | None = None, kind: str = "lane") -> int:
    """Revoke the calls and bursts that wait in a lane now, and return how many. Those that have a slot still run.

    With another ``kind``, revoke the calls that wait for the run limit of that name.
    If it is interrupted, call it again: the calls that it had removed are kept until they are recorded.
    ``on_progress`` is given the count so far, after each call.
    """
    kind, count = values.choice(kind, "kind", KINDS), 0
    name = lane(app, key).key if kind == "lane" else values.key(key, "the name")
    try:
        for count, _ in enumerate(purge_lane(app, name) if kind == "lane" else _purge_limit(app, kind, name), 1):
            if on_progress:
                on_progress(count)
    except Exception as error:
        raise LockableError(
            f"The purge of the {title_of(kind, name)} stopped after {count:,} calls; purge it again to finish. "
            f"{type(error).__name__}: {describe(error)}"
        ) from error
    logger.info("Purged %d calls from the %s", count, title_of(kind, name))
    return count


def _parked_calls(store: Store, name: str, start: int, stop: int) -> Iterator[CallInfo]:
    for offset in range(start, stop, _PAGE):
        view = store.run(
            scheduler_survey.read_lane(store, name, slots=5, offset=offset, parked=min(stop - offset, _PAGE))
        )
        for position, call in enumerate(view.parked, offset + 1):
            why, ahead = reasons.parked(call, position, view.slots), [other.task_id for other in view.slots]
            yield CallInfo(call.task_id, call.task, *why, name, call.since, position, ahead)
        if offset + _PAGE >= view.length.waiting:
            return


def _purge_limit(app: App, kind: str, name: str) -> Iterator[None]:
    store = runtime.store_for(app)
    for group in groups_that_need(store, kind, name):
        for call in scheduler_survey.each_waiting(store, group):
            if cancel(app, store, call.task_id, new_token()):
                yield
