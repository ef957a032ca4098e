"""Find the tasks that look guarded but would run unguarded."""

from __future__ import annotations

from contextlib import suppress

import celery

from celery_lockable.calls.options import CLASS_OPTIONS
from celery_lockable.calls.route import serial_queue_of
from celery_lockable.compat.types import App, Task
from celery_lockable.model.task_class import class_option, guards_itself, is_lockable

#: Other libraries use ``lock_key`` and ``on_locked``.
_ONLY_OURS = CLASS_OPTIONS - {"lock_key", "on_locked"} | {"run_limits", "debounce_period", "concurrency_replace"}


def task_faults(app: App) -> list[str]:
    """One sentence for each such task, which says what is wrong and what to do."""
    tasks = [task for name, task in sorted(app.tasks.items()) if not name.startswith("celery.")]
    return [fault for task in tasks if (fault := _missing_base(task) or _own_strategy(task) or _missing_key(task))]


def _missing_base(task: Task) -> str | None:
    options = sorted(option for option in _ONLY_OURS if getattr(task, option, None) is not None)
    if is_lockable(task) or not options:
        return None
    return (
        f"The task {task.name} sets {' and '.join(options)} but is not a LockableTask, so it runs unguarded; "
        "give it base=LockableTask."
    )


def _missing_key(task: Task) -> str | None:
    if class_option(task, "concurrency_limit") is None or class_option(task, "concurrency_key") is not None:
        return None
    return (
        f"The task {task.name} sets concurrency_limit but no concurrency_key, so a call without a key has no limit; "
        "give the task a concurrency_key, or pass both options on each call."
    )


def _own_strategy(task: Task) -> str | None:
    """A strategy hands a task's messages to the pool. Only Celery's own passes them through our guards."""
    if task.Strategy == celery.Task.Strategy:
        return None
    cause = f"The task {task.name} replaces Celery's Strategy, as celery-batches does, so"
    if is_lockable(task) and guards_itself(task):
        return f"{cause} a worker cannot hold its lock, concurrency key or run limits; use a Lock in its body instead."
    with suppress(Exception):  # a router may need the arguments of a real call
        if queue := serial_queue_of(task, (), {}):
            return f"{cause} the serial queue {queue!r} cannot run it in its turn; route it to another queue."
    return None
