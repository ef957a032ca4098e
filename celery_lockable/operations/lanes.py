"""Looking at lanes, and purging one."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from celery_lockable import runtime, values
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.limits.cancel import publish, record_as_revoked
from celery_lockable.model.header import MalformedHeader
from celery_lockable.model.parked import Parked
from celery_lockable.operations import routes
from celery_lockable.store import Store, lane_survey
from celery_lockable.store.failures import describe
from celery_lockable.store.lanes import Lane

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaneInfo:
    """One concurrency key. ``task_name`` to ``queue`` describe the call that has had a slot for longest."""

    key: str
    waiting: int
    oldest_wait: float  #: seconds
    admitted: int
    limit: int
    task_name: str | None
    task_id: str | None
    state: str | None
    host: str | None
    queue: str | None = None  #: the broker's queue that the call is sent to
    paused: bool = False


@dataclass(frozen=True)
class Lanes:
    """All lanes in use."""

    count: int
    waiting: int
    oldest_wait: float  #: seconds
    longest: list[LaneInfo]
    unfinished_purges: dict[str, int]  #: by lane, the purged calls that are not yet recorded as revoked
    oldest: list[LaneInfo] = field(default_factory=list)  #: those whose first waiting call has waited longest


@dataclass(frozen=True)
class SlotInfo:
    """A call that has one of its lane's slots."""

    task_name: str
    task_id: str
    state: str
    host: str | None
    queue: str | None
    age: float  #: seconds since it got the slot


def lanes(app: App, *, top: int = 10) -> Lanes:
    """The totals, the ``top`` lanes with the most waiting calls, and the ``top`` with the oldest. It reads them all."""
    top = values.count(top, "top", least=0)
    store = runtime.store_for(app)
    found = list(lane_survey.all_lengths(store))
    longest = heapq.nlargest(top, found, key=lambda length: (length.waiting, length.oldest_wait))
    oldest = heapq.nlargest(top, (it for it in found if it.waiting), key=lambda length: length.oldest_wait)
    described = _describe(app, store, {*longest, *oldest})
    return Lanes(
        count=len(found),
        waiting=sum(length.waiting for length in found),
        oldest_wait=max((length.oldest_wait for length in found), default=0.0),
        longest=[described[length.lane] for length in longest],
        unfinished_purges=dict(lane_survey.unrecorded(store)),
        oldest=[described[length.lane] for length in oldest],
    )


def lane(app: App, key: str) -> LaneInfo:
    store, name = runtime.store_for(app), values.key(key, "the lane")
    return _describe(app, store, lane_survey.lengths(store, [name]))[name]


def slots(app: App, key: str) -> list[SlotInfo]:
    """The calls that have a slot, oldest first. Of a lane with hundreds of slots, it is only some."""
    found = []
    for slot in lane_survey.slots(runtime.store_for(app), values.key(key, "the lane")):
        with suppress(MalformedHeader):
            message = Parked.decode(slot.message)
            state, host, queue = slot.state.decode(), slot.host.decode() or None, routes.queue_of(app, message)
            found.append(SlotInfo(*message.task_and_id(), state, host, queue, max(slot.age_ms, 0) / 1000))
    return sorted(found, key=lambda slot: -slot.age)


def unfinished_purge(app: App, key: str) -> int:
    """How many calls a purge has removed from the lane, and not yet recorded as revoked."""
    return lane_survey.unrecorded(runtime.store_for(app))[values.key(key, "the lane")]


@closing_connections()
def purge(app: App, key: str, *, on_progress: Callable[[int], object] | None = None) -> int:
    """Revoke the calls that wait in a lane now, and return how many. Those that have a slot still run.

    If it is interrupted, call it again: the calls that it had removed are kept until they are recorded.
    ``on_progress`` is given the count so far, after each call.
    """
    store, name, count = runtime.store_for(app), values.key(key, "the lane"), 0
    for call, data in lane_survey.drain(store, name):
        try:
            record_as_revoked(app, store, name, call, data, f"purged from the lane {name!r}")
        except Exception as error:
            raise LockableError(
                f"The purge of the lane {name!r} stopped after {count:,} calls; purge it again to finish. "
                f"{type(error).__name__}: {describe(error)}"
            ) from error
        count += 1
        if on_progress:
            on_progress(count)
    logger.info("Purged %d calls from the lane %r", count, name)
    return count


@closing_connections()
def set_paused(app: App, key: str, paused: bool) -> bool:
    lane = Lane(runtime.store_for(app), values.key(key, "the lane"))
    changed, slots = lane.store.run(lane.set_paused(paused))
    publish(app, lane, slots)
    logger.info("%s the lane %r", "Paused" if paused else "Resumed", lane.name)
    return changed


def _describe(app: App, store: Store, lengths: Collection[lane_survey.Length]) -> dict[str, LaneInfo]:
    fronts = lane_survey.fronts(store, (length.lane for length in lengths))
    return {length.lane: _info(app, length, front) for length, front in zip(lengths, fronts, strict=True)}


def _info(app: App, length: lane_survey.Length, front: lane_survey.Front) -> LaneInfo:
    try:
        message = Parked.decode(front.message)
    except MalformedHeader:  # no call has a slot, or its message cannot be read
        return LaneInfo(*length, front.used, front.limit, None, None, None, None, paused=bool(front.paused))
    state, host, queue = front.state.decode(), front.host.decode() or None, routes.queue_of(app, message)
    return LaneInfo(*length, front.used, front.limit, *message.task_and_id(), state, host, queue, bool(front.paused))
