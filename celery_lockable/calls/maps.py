"""Celery's ``map``, ``starmap`` and ``chunks`` call a task's body directly, where no guard could hold it back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from celery import signature

from celery_lockable import runtime
from celery_lockable.calls.options import CallOptions, take_call_options
from celery_lockable.calls.route import serial_queue_of
from celery_lockable.errors import ConfigurationError
from celery_lockable.limits.running import holds


def refuse_guarded_maps(app: Any) -> None:
    """Make a map of a guarded task fail before it runs any item. ``chunks`` is a group of ``starmap`` calls."""
    for name, star in (("celery.map", False), ("celery.starmap", True)):
        builtin = app.tasks[name]
        builtin.run = partial(_checked, app, builtin.run, star)


def _checked(app: Any, run: Callable[[Any, Any], Any], star: bool, task: Any, it: Sequence[Any]) -> Any:
    mapped, items = signature(task, app=app), list(it)
    for item in items:
        if guard := _guard(mapped.type, item if star else (item,), dict(mapped.options)):
            raise ConfigurationError(
                f"{mapped.task} has {guard}, which map, starmap and chunks would bypass, so no item was run. "
                f"Send each item as its own call: group(task.s({'*' * star}item) for item in items)"
            )
    return run(task, items)


def _guard(task: Any, args: Sequence[Any], options: dict[str, Any]) -> str | None:
    """The guard that this item would have as a call of its own, unless the map itself holds it."""
    call = CallOptions(task.name, task, args, {}, take_call_options(options))
    if call.asks_for_guard:
        if lane := call.lane(""):
            return f"the concurrency key {lane.key!r}"
        if call.lock(runtime.settings_for(task.app), ""):
            return "a lock"
    queue = serial_queue_of(task, args, options)
    return f"the serial queue {queue!r}" if queue and not holds("serial queue", queue) else None
