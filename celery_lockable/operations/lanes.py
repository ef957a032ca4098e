"""Looking at lanes, and pausing or purging one."""

from __future__ import annotations

import heapq
import logging
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from celery_lockable import runtime, values
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.operations.reasons import state_of
from celery_lockable.operations.results import ResultsLock, forget_failure, has_succeeded_since
from celery_lockable.outcome import has_result
from celery_lockable.scheduled_calls.chores import record_all
from celery_lockable.scheduler import Scheduler, failed_calls, scheduler_survey
from celery_lockable.scheduler.scheduler_survey import LaneView
from celery_lockable.store import Store
from celery_lockable.store.failures import describe
from celery_lockable.store.scan import pages

logger = logging.getLogger(__name__)

#: How many of a lane's slots are listed.
_MOST_SLOTS = 100

#: Prefixes of the lane names that older versions made, each with what to use instead.
_FORMER_LANES = {
    "(debounce) ": "A burst is under its plain debounce key, {!r}",
    "(limits) ": "Give the run limit's name and its kind, as in `purge NAME --kind rate` or `pause NAME --kind lock`",
    "(waiting for) ": "Use `explain ID` or `cancel ID` for a call that waits for a lock",
    "(joined to) ": "Use `explain ID` or `cancel ID` for a joined call",
}


@dataclass(frozen=True)
class LaneFailure:
    """A call that has failed for good, and so has paused its lane."""

    task_name: str
    task_id: str
    error: str


@dataclass(frozen=True)
class LaneInfo:
    """One concurrency or debounce key. ``task_name`` to ``queue`` describe the call that has had a slot for longest.

    If no call has a slot, they describe the oldest burst.
    """

    key: str
    waiting: int
    oldest_wait: float  #: seconds
    admitted: int
    limit: int
    task_name: str | None
    task_id: str | None
    state: str | None  #: as ``explain`` names it
    host: str | None
    queue: str | None = None  #: the broker's queue that the call is sent to
    paused: bool = False
    bursts: int = 0  #: one for each task that is being debounced under this key
    unrecorded: int = 0  #: calls that a purge has removed, and not yet recorded as revoked
    failure: LaneFailure | None = None  #: the call that has paused it
    back_off_until: float | None = None  #: a Unix time
    held_back: int = 0  #: from `lane`: the calls in its first 100 slots that are delayed or wait under run limits

    @property
    def title(self) -> str:
        return f"lane {self.key!r}"

    @property
    def purgeable(self) -> int:
        """How many calls a purge would revoke."""
        return self.waiting + self.bursts + self.unrecorded + self.held_back

    @property
    def is_in_use(self) -> bool:
        return bool(self.purgeable or self.admitted or self.paused or self.back_off_until)


@dataclass(frozen=True)
class Lanes:
    """All lanes in use."""

    count: int
    waiting: int
    oldest_wait: float  #: seconds
    longest: list[LaneInfo]
    unfinished_purges: dict[str, int]  #: by lane, the purged calls that are not yet recorded as revoked
    oldest: list[LaneInfo] = field(default_factory=list)  #: the lanes whose first waiting call has waited longest
    paused_by_failure: int = 0  #: how many lanes a failed call has paused
    failed: list[LaneInfo] = field(default_factory=list)  #: those of them that have waited longest


@dataclass(frozen=True)
class SlotInfo:
    """A call that has one of its lane's slots, or the newest call of a burst."""

    task_name: str
    task_id: str
    state: str
    host: str | None
    queue: str | None
    age: float  #: seconds since it got the slot; 0 for a burst


def lanes(app: App, *, top: int = 10) -> Lanes:
    """The totals, the ``top`` lanes with the most waiting calls, and the ``top`` with the oldest. It reads them all."""
    top = values.count(top, "top", least=0)
    store = runtime.store_for(app)
    found = list(scheduler_survey.all_lengths(store))
    longest = heapq.nlargest(top, found, key=lambda length: (length.waiting, length.oldest_wait))
    oldest = heapq.nlargest(top, (it for it in found if it.waiting), key=lambda length: length.oldest_wait)
    failed = heapq.nlargest(top, (it for it in found if it.has_failed), key=lambda length: length.oldest_wait)
    described: dict[str, LaneInfo] = {}
    for page in pages({*longest, *oldest, *failed}):
        views = store.run_all([scheduler_survey.read_lane(store, length.lane) for length in page])
        # The lengths stay those that the totals were made from.
        described |= {it.lane: _info(store, view._replace(length=it)) for it, view in zip(page, views, strict=True)}
    return Lanes(
        count=len(found),
        waiting=sum(length.waiting for length in found),
        oldest_wait=max((length.oldest_wait for length in found), default=0.0),
        longest=[described[length.lane] for length in longest],
        unfinished_purges={length.lane: length.unrecorded for length in found if length.unrecorded},
        oldest=[described[length.lane] for length in oldest],
        paused_by_failure=sum(length.has_failed for length in found),
        failed=[described[length.lane] for length in failed],
    )


def lane(app: App, key: str) -> LaneInfo:
    store, name = runtime.store_for(app), values.key(key, "the lane")
    info = _info(store, store.run(scheduler_survey.read_lane(store, name, slots=_MOST_SLOTS)))
    for start, advice in _FORMER_LANES.items():
        if name.startswith(start) and not info.is_in_use:
            raise ConfigurationError(f"There is no lane {name!r} any more. {advice.format(name.removeprefix(start))}.")
    return info


def slots(app: App, key: str) -> list[SlotInfo]:
    """The calls that have a slot, oldest first, and then the bursts. Of hundreds of slots, only some are listed."""
    store = runtime.store_for(app)
    return _slots(store, store.run(scheduler_survey.read_lane(store, values.key(key, "the lane"), slots=_MOST_SLOTS)))


@closing_connections()
def set_paused(app: App, key: str, paused: bool) -> bool:
    store, name = runtime.store_for(app), lane(app, key).key
    has_failed = not paused and store.run(scheduler_survey.read_lane(store, name)).failure
    with ResultsLock(store) if has_failed else nullcontext() as lock:
        if lock:
            _forget_failures(app, store, name, lock)
        first = answer = store.run(Scheduler(store).change_lane(name, paused=paused))
    store.run(record_all(app, store, answer.handed))
    while answer.unfinished:
        answer = store.run(Scheduler(store).change_lane(name))
        store.run(record_all(app, store, answer.handed))
    logger.info("%s the lane %r", "Paused" if paused else "Resumed", name)
    return first.status == "changed"


def _forget_failures(app: App, store: Store, name: str, lock: ResultsLock) -> None:
    """Remove the results of the failed calls at the front of a paused lane. The lane resumes even if that fails.

    A call that has succeeded after all leaves the lane instead, or it would run twice.
    """
    view = store.run(scheduler_survey.read_lane(store, name, parked=_MOST_SLOTS))
    try:
        for call in (it for it in view.parked if it.error and view.paused):
            request = StoredMessage.decode(scheduler_survey.message_of(store, call)).request(app)
            if has_succeeded_since(app, request, call.since):
                logger.info("%s[%s] has succeeded since it paused its lane, so it is over", call.task, call.task_id)
                if kept := store.run(failed_calls.find(store, call.task_id)):
                    store.run(failed_calls.discard(store, kept))
                store.run(Scheduler(store).withdraw(call.id))
            elif has_result(app, request):
                forget_failure(app, request, lock)
    except Exception as error:
        logger.warning("A call of the lane %r shows its old failure until it has run again: %s", name, describe(error))


def _slots(store: Store, view: LaneView) -> list[SlotInfo]:
    return [
        SlotInfo(
            call.task,
            call.task_id,
            state_of(call, store.settings.lease),
            call.host if call.state == "running" else None,
            call.queue_name,
            max(call.in_slot_for, 0),
        )
        for call in (*view.slots, *sorted(view.bursts, key=lambda burst: burst.since))
    ]


def _info(store: Store, view: LaneView) -> LaneInfo:
    (name, waiting, oldest_wait, unrecorded, _), front = view.length, next(iter(_slots(store, view)), None)
    failure = (
        LaneFailure(view.failure["task"], view.failure["task_id"], view.failure["error"]) if view.failure else None
    )
    held_back = sum(it.state == "delayed" or (it.state in ("blocked", "ready") and bool(it.needs)) for it in view.slots)
    info = LaneInfo(name, waiting, oldest_wait, view.used, view.limit, None, None, None, None, None, view.paused)
    if front:
        info = replace(
            info,
            task_name=front.task_name,
            task_id=front.task_id,
            state=front.state,
            host=front.host,
            queue=front.queue,
        )
    return replace(
        info,
        failure=failure,
        bursts=len(view.bursts),
        unrecorded=unrecorded,
        back_off_until=view.back_off_until,
        held_back=held_back,
    )
