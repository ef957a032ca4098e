"""The run limits that calls wait for, and the rates that are backing off."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import time

from celery_lockable import runtime, values
from celery_lockable.compat.types import App
from celery_lockable.model.header import MalformedHeader, NewerHeader
from celery_lockable.model.parked import Parked
from celery_lockable.model.run_limits import LIMITS_LANE, RunLimit
from celery_lockable.operations.finding import Finding
from celery_lockable.operations.lanes import LaneInfo, Lanes
from celery_lockable.operations.lanes import lanes as read_lanes
from celery_lockable.store import Store, lane_calls, lane_survey, survey
from celery_lockable.store.call_lines import RATE, CallLine, indexed_limits
from celery_lockable.store.rates import RateLine
from celery_lockable.store.semaphores import READ_WRITE

logger = logging.getLogger(__name__)

KINDS = ("lock", "semaphore", READ_WRITE, RATE)
NOUNS = {READ_WRITE: "read-write lock", RATE: "rate limit"}
#: How many lanes and limits are read. Of the lanes, they are the longest.
_MOST = 1000


@dataclass(frozen=True)
class LimitInfo:
    """One lock, semaphore or rate limit, and what waits for it."""

    kind: str  #: "lock", "semaphore", "read-write" or "rate"
    name: str
    waiting: int  #: calls: those in its own line, and those in ``lanes``
    oldest_wait: float  #: seconds
    first_calls: list[tuple[str, str]]  #: the task's name and id of up to 20 calls that sleep in its own line
    waiting_threads: int  #: ordinary code that waits for it
    back_off_until: float | None  #: a Unix time
    lanes: list[str]  #: where its calls without a concurrency key are parked

    @property
    def title(self) -> str:
        return f"{NOUNS.get(self.kind, self.kind)} {self.name!r}"


def limits(app: App, *, lanes: Lanes | None = None) -> list[LimitInfo]:
    """Up to about a thousand: back-offs first, then by waiting calls. Pass ``lanes`` if you have just read them."""
    store = runtime.store_for(app)
    parked = _parked_by_limit(store, lanes or read_lanes(app, top=_MOST))
    names = {(line.namespace, line.name) for line in indexed_limits(store, _MOST)} | parked.keys()
    found = [info for info in _describe(store, sorted(names), parked) if info.waiting or info.back_off_until]
    return sorted(found, key=lambda info: (not info.back_off_until, -info.waiting))


def limit(app: App, kind: str, name: str, *, lanes: Lanes | None = None) -> LimitInfo:
    store, wanted = runtime.store_for(app), (values.choice(kind, "kind", KINDS), values.key(name, "the name"))
    return _describe(store, [wanted], _parked_by_limit(store, lanes or read_lanes(app, top=_MOST)))[0]


def end_back_off(app: App, name: str) -> bool:
    """Let a rate go on at once. Return whether it was backing off."""
    line = RateLine(runtime.store_for(app), values.key(name, "the name"))
    if ended := line.store.run(line.end_back_off()):
        logger.info("Ended the back-off of the rate limit %r", line.name)
    return ended


def findings_in(found: list[LimitInfo]) -> Iterator[Finding]:
    for info in found:
        if info.back_off_until:
            left = values.duration(max(info.back_off_until - time(), 0))
            yield Finding(
                "warning", "limits", f"The {info.title} backs off for another {left}; `resume --rate` ends that"
            )


def listed_in(message: Parked | None) -> tuple[tuple[RunLimit, ...], RunLimit | None]:
    """A stored call's run limits, and the one that refused it last."""
    with suppress(MalformedHeader, NewerHeader):
        if message and (header := message.header()).limits:
            return header.limits, next(
                (it for it in header.limits if header.turn and it.id == header.turn.waits_for), None
            )
    return (), None


def back_offs(store: Store, listed: Sequence[RunLimit]) -> dict[RunLimit, float]:
    """Those of the limits that are backing off, each with the Unix time at which that ends."""
    rates = [limit for limit in listed if limit.rate]
    found = store.run_all([CallLine(store, RATE, rate.name).describe() for rate in rates])
    return {rate: it.back_off_until for rate, it in zip(rates, found, strict=True) if it.back_off_until}


def holding_tasks(store: Store, limit: RunLimit) -> list[str]:
    """The ids of up to five tasks that have its permits."""
    entries = [] if limit.rate else survey.read_locks(store, [survey.Name(limit.namespace, limit.name)])[0]
    return [entry.record["id"] for entry in entries if "id" in entry.record][:5]


def _parked_by_limit(store: Store, lanes: Lanes) -> dict[tuple[str, str], list[LaneInfo]]:
    ours = [lane for lane in lanes.longest if lane.waiting and lane.key.startswith(LIMITS_LANE)]
    found: dict[tuple[str, str], list[LaneInfo]] = defaultdict(list)
    for lane, front in zip(ours, lane_survey.fronts(store, [lane.key for lane in ours]), strict=True):
        with suppress(MalformedHeader):
            for each in listed_in(Parked.decode(front.message or _first_parked(store, lane.key)))[0]:
                found[each.namespace, each.name].append(lane)
    return found


def _first_parked(store: Store, lane: str) -> bytes:
    """For a paused lane, in which no call may have a slot."""
    return next((head for _, head in store.run(lane_calls.page_of(store, lane, 0, 1)).calls), b"")


def _describe(
    store: Store, names: Sequence[tuple[str, str]], parked: dict[tuple[str, str], list[LaneInfo]]
) -> list[LimitInfo]:
    found = []
    for name, line in zip(names, store.run_all([CallLine(store, *name).describe() for name in names]), strict=True):
        lanes = parked.get(name, [])
        waiting = line.calls + sum(lane.waiting for lane in lanes)
        oldest = max([line.oldest_wait, *(lane.oldest_wait for lane in lanes)])
        keys = [lane.key for lane in lanes]
        found.append(LimitInfo(*name, waiting, oldest, line.first_calls, line.threads, line.back_off_until, keys))
    return found
