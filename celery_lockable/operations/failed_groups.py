"""Counts the failed calls that are kept, by their task and their lane."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import chain, islice

from celery_lockable import runtime
from celery_lockable.compat.types import App
from celery_lockable.operations.patterns import CallFilter
from celery_lockable.scheduler import failed_calls

#: How many of the oldest calls are counted.
MOST_GROUPED = 1000


@dataclass(frozen=True)
class FailedGroup:
    """The failed calls of one task in one lane."""

    task_name: str
    lane: str | None
    count: int
    error: str  #: the newest call's


def failed_groups(app: App, *, task: str | None = None, lane: str | None = None) -> list[FailedGroup]:
    """Group the oldest of the calls that match the patterns. The largest group comes first."""
    chosen, calls = CallFilter(task, lane), chain.from_iterable(failed_calls.pages_of_all(runtime.store_for(app)))
    matching = list(islice((call for call in calls if chosen.matches(call.task, call.lane)), MOST_GROUPED))
    errors = {(call.task, call.lane): call.error for call in matching}
    counts = Counter((call.task, call.lane) for call in matching)
    return [FailedGroup(*group, count, errors[group]) for group, count in counts.most_common()]
