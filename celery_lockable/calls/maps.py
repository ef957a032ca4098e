"""Refuse ``map``, ``starmap`` and ``chunks`` of a guarded task. They call its body directly, past every guard."""

from __future__ import annotations

from collections.abc import Sequence

from celery.canvas import Signature

from celery_lockable import runtime
from celery_lockable.calls.options import CallOptions, take_call_options
from celery_lockable.compat.hooks import check_items_first
from celery_lockable.compat.types import App, Task
from celery_lockable.errors import ConfigurationError
from celery_lockable.limits.running import holds
from celery_lockable.model.routes import serial_queue_of
from celery_lockable.model.task_class import class_option


def refuse_guarded_maps(app: App) -> None:
    """Make a map of a guarded task fail before it runs any item."""
    check_items_first(app, _refuse_if_guarded)


def _refuse_if_guarded(mapped: Signature, args: Sequence[object], star: bool) -> None:
    if guard := _guard(mapped.type, args, dict(mapped.options)):
        raise ConfigurationError(
            f"{mapped.task} has {guard}, which map, starmap and chunks would bypass, so no item was run. "
            f"Send each item as its own call: group(task.s({'*' * star}item) for item in items)"
        )


def _guard(task: Task, args: Sequence[object], options: dict[str, object]) -> str | None:
    """The guard that this item would have as a call of its own, unless the map itself holds it."""
    call = CallOptions(task.name, task, args, {}, take_call_options(options))
    if call.asks_for_guard:
        if lane := call.lane():
            return f"the concurrency key {lane.key!r}"
        if call.lock(runtime.settings_for(task.app), ""):
            return "a lock"
        if call.given.get("debounce_period") or class_option(task, "debounce_period"):
            return "a debounce_period"
        if limits := call.run_limits():
            return f"the {limits[0]} in its run_limits"
    queue = serial_queue_of(task, args, options)
    return f"the serial queue {queue!r}" if queue and not holds("serial queue", queue) else None
