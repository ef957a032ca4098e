"""Debounce. A *burst* is one delayed call, which each later call with the same key replaces and puts off.

This file checks the options, and ``debounce.lua`` keeps the bursts. All callers of a burst get one task id, which
``scheduled_calls/scheduled_sending.py`` sees to.
"""

from __future__ import annotations

from collections.abc import Callable

from celery_lockable import values
from celery_lockable.errors import ConfigurationError
from celery_lockable.model.header import Header
from celery_lockable.model.second_calls import Circumstances, Debounce
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, optional_text
from celery_lockable.store.lease import millis

NOT_WITH_A_LOCK = (
    "debounce_period cannot go with a task lock (lock, lock_period or lock_until), which would reject the newest "
    "call; to keep runs from overlapping, use a concurrency_key"
)


def debounce_for(
    header: Header, call: Circumstances, period: object, max_wait: object, key: Callable[[], str]
) -> Debounce | None:
    """Check a call's ``debounce_period`` and ``debounce_max_wait``. Return None if the call is not debounced."""
    if not (seconds := values.seconds(period, "debounce_period")):
        return None
    if header.lock:
        raise ConfigurationError(NOT_WITH_A_LOCK)
    if queue := call.serial_queue():
        raise ConfigurationError(f"debounce_period cannot go with the serial queue {queue!r}; use a concurrency_key")
    if call.is_in_a_workflow:
        return None
    if call.is_delayed:
        raise ConfigurationError("debounce_period cannot go with a countdown or an eta, as it sets the time itself")
    longest = values.MAX_SECONDS if max_wait is None else values.seconds(max_wait, "debounce_max_wait")
    return Debounce(key(), seconds, longest)


def describe_burst(burst: Debounce) -> dict[str, object]:
    """Return the ``burst`` of an ``Addition``."""
    return {"key": burst.key, "period": millis(burst.period), "max_wait": millis(burst.max_wait)}


def id_of_open_burst(store: Store, key: str, task: str) -> Command[str | None]:
    return Scheduler(store).command("burst_id", optional_text, key=key, task=task)
