"""Describes the run limits that calls wait for, and the rates that are backing off."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from celery_lockable import runtime, values
from celery_lockable.compat.types import App
from celery_lockable.locks.semaphores import READ_WRITE
from celery_lockable.model.run_limits import RATE
from celery_lockable.operations.scheduler_survey import GroupView, all_groups, first_waiting, survey
from celery_lockable.store import Store
from celery_lockable.store.commands import Command

LIMIT_KINDS = ("lock", "semaphore", READ_WRITE, RATE)
#: What people call a kind, where that is more than its name.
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
    """Name a lane or a limit for a sentence, as in "rate limit 'api'"."""
    return f"{NOUNS.get(kind, kind)} {name!r}"


def limits(app: App) -> list[LimitInfo]:
    """List up to about a thousand run limits that have waiting calls or back off: back-offs first, then the busiest."""
    store, groups = runtime.store_for(app), defaultdict(list)
    for group in all_groups(store):
        for name in group.limits if group.waiting else ():
            groups[name].append(group)
    names = heapq.nlargest(_MOST_LIMITS, groups, key=lambda name: sum(group.waiting for group in groups[name]))
    (backed_off,) = store.server.execute(("ZRANGE", f"{store.keys.scheduler}back-offs", -_MOST_LIMITS, -1))
    names += [f"{RATE}:{name.decode()}" for name in backed_off]  # some of these back-offs may have ended
    found = [it for it in _describe(store, {name: groups[name] for name in names}) if it.waiting or it.back_off_until]
    return sorted(found, key=lambda info: (not info.back_off_until, -info.waiting, info.name))


def limit(app: App, kind: str, name: str) -> LimitInfo:
    """Describe one run limit, whether or not it is in use."""
    store, kind, name = runtime.store_for(app), values.choice(kind, "kind", LIMIT_KINDS), values.key(name, "the name")
    groups = groups_that_need(store, kind, name)
    (info,) = _describe(store, {f"{kind}:{name}": [group for group in groups if group.waiting]})
    return replace(info, is_in_use=info.is_in_use or bool(groups))


def groups_that_need(store: Store, kind: str, name: str) -> list[GroupView]:
    return [group for group in all_groups(store) if f"{kind}:{name}" in group.limits]


def read_limit(store: Store, full_name: str) -> Command[LimitInfo]:
    """Read a run limit, such as "rate:api", without the calls that wait for it."""
    kind, _, name = full_name.partition(":")

    def decode(fields: dict[str, Any]) -> LimitInfo:
        return LimitInfo(kind, name, 0, 0, [], back_off_until=fields.pop("back_off_until", None), **fields)

    return survey(store, "limit", decode, name=full_name)


def _describe(store: Store, groups_by_limit: Mapping[str, list[GroupView]]) -> list[LimitInfo]:
    infos = store.run_all([read_limit(store, name) for name in groups_by_limit])
    fronts = first_waiting(store, list(groups_by_limit.values()), 0, _FIRST_CALLS)
    return [
        replace(
            info,
            waiting=sum(group.waiting for group in groups),
            oldest_wait=max((group.oldest_wait for group in groups), default=0),
            first_calls=[(call.task, call.task_id) for call in calls],
        )
        for info, groups, calls in zip(infos, groups_by_limit.values(), fronts, strict=True)
    ]
