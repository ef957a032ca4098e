"""Work out a retry's lock and lane. It keeps the earlier attempt's, unless its options or arguments ask for others."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from celery_lockable.calls.options import CallOptions
from celery_lockable.compat.types import Task
from celery_lockable.model.header import HEADER, Header
from celery_lockable.model.task_class import is_lockable
from celery_lockable.settings import Settings
from celery_lockable.values import as_text

LOCK_OPTIONS = frozenset({"lock", "lock_until", "lock_key", "lock_bypass"})
LANE_OPTIONS = frozenset({"concurrency_key", "concurrency_limit"})


def earlier_header(name: str, task: Task | None, options: Mapping[str, Any]) -> Header | None:
    """The header of the attempt that a call retries, if any. A retry that was given new headers lacks it."""
    text = (options.get("headers") or {}).get(HEADER)
    if text is None and options.get("retries") and task is not None:
        text = task.request.get(HEADER)
    header = Header.decode(text, name, options.get("task_id")) if text else None
    return header if header and (header.has_limits or header.options is None) else None


def carry_over(earlier: Header, header: Header, retry: CallOptions, settings: Settings, ticket: str) -> None:
    """Give a retry's header the earlier attempt's lock, lane and head start, or those that its options name."""
    if LOCK_OPTIONS.isdisjoint(retry.given):
        header.lock = earlier.lock and replace(earlier.lock, ticket=ticket)
    elif lock := retry.lock(settings, ticket):
        header.lock = lock
        if earlier.lock and earlier.lock.key == lock.key:  # it is still the accepted call
            lock.since, lock.digest = earlier.lock.since, earlier.lock.digest
    header.lane = earlier.lane if LANE_OPTIONS.isdisjoint(retry.given) else retry.lane()
    header.head_start = retry.head_start(header) if "head_start" in retry.given else earlier.head_start
    if earlier.retries == header.retries:  # a back-off is the same attempt again
        header.back_offs = earlier.back_offs + 1


def moved_keys(task: Task | None, earlier: Header, retry: CallOptions) -> dict[str, str]:
    """The keys that the task's own ``lock_key`` and ``concurrency_key`` give for a retry's new arguments.

    A key moves only if the old arguments still lead to it. Any other key came from an option of the first call, or
    from something that only the first caller knew.
    """
    moved: dict[str, str] = {}
    if task is None or not is_lockable(task) or task.request.id != earlier.id:
        return moved
    first = CallOptions.of_running(task)
    for option, part in (("lock_key", earlier.lock), ("concurrency_key", earlier.lane)):
        follows_arguments = False
        with suppress(Exception):
            if part and option not in retry.given and not first.has_arguments_of(retry):
                follows_arguments = first.key(option) == part.key
        if part and follows_arguments and (key := retry.key(option)) and key != part.key:
            moved[option] = key
    return moved


def completed(given: Mapping[str, object], earlier: Header) -> dict[str, Any]:
    """Complete a retry's options. If it changes part of its lock or lane, the rest comes from the earlier attempt."""
    kept: dict[str, object] = {}
    if (lock := earlier.lock) and not LOCK_OPTIONS.isdisjoint(given):
        mode = "succeeded" if lock.keeps else lock.mode
        kept |= {"lock_key": lock.key, "lock_until": mode}
        if as_text(given.get("lock_until", mode)).strip().lower() == mode:
            kept["lock"] = lock.keeps or lock.period  # a period means something else in another mode
    if (lane := earlier.lane) and not LANE_OPTIONS.isdisjoint(given):
        kept["concurrency_key"] = lane.key
        if as_text(given.get("concurrency_key", lane.key)) == lane.key:
            kept["concurrency_limit"] = lane.limit
    return kept | dict(given)
