"""The run limits that calls wait for, and the rates that are backing off."""

from __future__ import annotations

import heapq
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from time import time

from celery_lockable import runtime, values
from celery_lockable.compat.types import App
from celery_lockable.locks.semaphores import READ_WRITE
from celery_lockable.model.run_limits import RATE
from celery_lockable.operations.finding import Finding
from celery_lockable.scheduler import Scheduler, scheduler_survey
from celery_lockable.scheduler.scheduler_survey import GroupView
from celery_lockable.store import Store

logger = logging.getLogger(__name__)

KINDS = ("lock", "semaphore", READ_WRITE, RATE)
NOUNS = {READ_WRITE: "read-write lock", RATE: "rate limit"}
_MOST_LIMITS, _FIRST_CALLS = 1000, 20


@dataclass(frozen=True)
class LimitInfo:
    """One lock, semaphore or rate limit, and what waits for it."""

    kind: str  #: "lock", "semaphore", "read-write" or "rate"
    name: str
    waiting: int  #: the blocked and ready calls that need it
    oldest_wait: float  #: seconds
    first_calls: list[tuple[str, str]]  #: the task's name and id of the first 20 of those
    waiting_threads: int  #: ordinary code that waits for it
    back_off_until: float | None  #: a Unix time
    paused: bool  #: whether calls are kept from taking it
    is_in_use: bool = False  #: whether anything needs it, holds it or has just used it
    is_stopped: bool = False  #: whether it is set to 0

    @property
    def title(self) -> str:
        return title_of(self.kind, self.name)


def title_of(kind: str, name: str) -> str:
    return f"{NOUNS.get(kind, kind)} {name!r}"


def limits(app: App) -> list[LimitInfo]:
    """List up to about a thousand run limits that have waiting calls or back off: back-offs first, then the busiest."""
    store = runtime.store_for(app)
    groups = _groups_by_limit(store)
    names = heapq.nlargest(_MOST_LIMITS, groups, key=lambda name: sum(group.waiting for group in groups[name]))
    names += [f"{RATE}:{name}" for name in scheduler_survey.rates_that_backed_off(store, _MOST_LIMITS)]
    found = [it for it in _describe(store, {name: groups[name] for name in names}) if it.waiting or it.back_off_until]
    return sorted(found, key=lambda info: (not info.back_off_until, -info.waiting, info.name))


def limit(app: App, kind: str, name: str) -> LimitInfo:
    store, kind, name = runtime.store_for(app), values.choice(kind, "kind", KINDS), values.key(name, "the name")
    groups = groups_that_need(store, kind, name)
    info = _describe(store, {f"{kind}:{name}": [group for group in groups if group.waiting]})[0]
    return replace(info, is_in_use=info.is_in_use or bool(groups))


def end_back_off(app: App, name: str) -> bool:
    """Let a rate go on at once. Return whether it was backing off."""
    store, name = runtime.store_for(app), values.key(name, "the name")
    if ended := store.run(Scheduler(store).end_back_off(name)):
        logger.info("Ended the back-off of the rate limit %r", name)
    return ended


def set_paused(app: App, kind: str, name: str, paused: bool) -> bool:
    store, kind, name = runtime.store_for(app), values.choice(kind, "kind", KINDS), values.key(name, "the name")
    changed = store.run(Scheduler(store).pause_limit(f"{kind}:{name}", paused=paused))
    logger.info("%s the %s", "Paused" if paused else "Resumed", title_of(kind, name))
    return changed


def findings_in(found: list[LimitInfo]) -> Iterator[Finding]:
    for info in found:
        if info.paused:
            yield Finding(
                "warning", "limits", f"The {info.title} is paused; `resume NAME --kind {info.kind}` ends that"
            )
        if info.back_off_until:
            left = values.duration(max(info.back_off_until - time(), 0))
            yield Finding(
                "warning", "limits", f"The {info.title} backs off for another {left}; `resume --rate` ends that"
            )


def groups_that_need(store: Store, kind: str, name: str) -> list[GroupView]:
    return [group for group in scheduler_survey.all_groups(store) if f"{kind}:{name}" in group.limits]


def _groups_by_limit(store: Store) -> defaultdict[str, list[GroupView]]:
    found = defaultdict(list)
    for group in scheduler_survey.all_groups(store):
        for name in group.limits if group.waiting else ():
            found[name].append(group)
    return found


def _describe(store: Store, groups_by_limit: Mapping[str, list[GroupView]]) -> list[LimitInfo]:
    views = store.run_all([scheduler_survey.read_limit(store, name) for name in groups_by_limit])
    fronts = scheduler_survey.first_waiting(store, list(groups_by_limit.values()), 0, _FIRST_CALLS)
    found = []
    for (full_name, groups), view, calls in zip(groups_by_limit.items(), views, fronts, strict=True):
        kind, _, name = full_name.partition(":")
        oldest_wait = max([0, *(group.oldest_wait for group in groups)])
        first_calls = [(call.task, call.task_id) for call in calls]
        found.append(LimitInfo(kind, name, sum(group.waiting for group in groups), oldest_wait, first_calls, *view))
    return found
