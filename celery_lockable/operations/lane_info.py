"""Describes one lane, or counts them all."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from celery_lockable import runtime, values
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.operations.scheduler_survey import CallView, all_rows, survey, view_of
from celery_lockable.store import Store
from celery_lockable.store.commands import Command
from celery_lockable.store.scan import pages

#: How many of a lane's slots are listed.
MOST_SLOTS = 100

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
    task_name: str | None = None
    task_id: str | None = None
    state: str | None = None  #: as ``explain`` names it
    host: str | None = None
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
        """How many calls a purge would revoke, besides any batch that is not yet due and so not yet in the lane."""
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


class LaneView(NamedTuple):
    """One lane, with some of its calls. Each list has the oldest first."""

    info: LaneInfo
    slots: list[CallView]
    bursts: list[CallView]
    parked: list[CallView]


class _Length(NamedTuple):
    """The few facts that are read of every lane."""

    key: str
    waiting: int
    oldest_wait: float
    unrecorded: int
    has_failed: bool


def lanes(app: App, *, top: int = 10) -> Lanes:
    """Return the totals, and the ``top`` lanes with the most waiting calls and with the oldest. It reads them all."""
    top, store = values.count(top, "top", least=0), runtime.store_for(app)
    found = list(map(_Length._make, all_rows(store, "lanes")))
    longest = heapq.nlargest(top, found, key=lambda it: (it.waiting, it.oldest_wait))
    oldest = heapq.nlargest(top, (it for it in found if it.waiting), key=lambda it: it.oldest_wait)
    failed = heapq.nlargest(top, (it for it in found if it.has_failed), key=lambda it: it.oldest_wait)
    infos = {}
    for page in pages({*longest, *oldest, *failed}):
        for it, view in zip(page, store.run_all([read_lane(store, it.key) for it in page]), strict=True):
            # The lengths stay those that the totals were made from.
            infos[it] = replace(view.info, waiting=it.waiting, oldest_wait=it.oldest_wait, unrecorded=it.unrecorded)
    return Lanes(
        count=len(found),
        waiting=sum(it.waiting for it in found),
        oldest_wait=max((it.oldest_wait for it in found), default=0.0),
        longest=[infos[it] for it in longest],
        unfinished_purges={it.key: it.unrecorded for it in found if it.unrecorded},
        oldest=[infos[it] for it in oldest],
        paused_by_failure=sum(it.has_failed for it in found),
        failed=[infos[it] for it in failed],
    )


def lane(app: App, key: str) -> LaneInfo:
    """Describe one lane, whether or not it is in use."""
    return view_lane(app, key).info


def view_lane(app: App, key: str) -> LaneView:
    """Read the lane that an operator has named, with its bursts and the calls in its first slots."""
    store, name = runtime.store_for(app), values.key(key, "the lane")
    view = store.run(read_lane(store, name, slots=MOST_SLOTS))
    for start, advice in _FORMER_LANES.items():
        if name.startswith(start) and not view.info.is_in_use:
            raise ConfigurationError(f"There is no lane {name!r} any more. {advice.format(name.removeprefix(start))}.")
    return view


def read_lane(store: Store, name: str, *, slots: int = 1, offset: int = 0, parked: int = 0) -> Command[LaneView]:
    return survey(store, "lane", _decode, lane=name, slots=slots, offset=offset, parked=parked)


def _decode(fields: dict[str, Any]) -> LaneView:
    slots, bursts, parked = (list(map(view_of, fields.pop(part))) for part in ("slots", "bursts", "parked"))
    bursts.sort(key=lambda burst: burst.since)
    if failure := fields.get("failure"):
        fields["failure"] = LaneFailure(failure["task"], failure["task_id"], failure["error"])
    if front := next(iter(slots + bursts), None):
        fields.update(task_name=front.task, task_id=front.task_id, state=front.shown_state)
        fields.update(host=front.runs_on, queue=front.queue)
    held_back = sum(it.state == "delayed" or (it.state in ("blocked", "ready") and bool(it.needs)) for it in slots)
    return LaneView(LaneInfo(**fields, bursts=len(bursts), held_back=held_back), slots, bursts, parked)
