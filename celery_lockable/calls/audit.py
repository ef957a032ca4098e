"""Find the tasks that look guarded but would run unguarded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

import celery

from celery_lockable import values
from celery_lockable.calls import listed_limits
from celery_lockable.calls.class_mistakes import has_debounce_for_a_period, mistakes_in
from celery_lockable.calls.options import CLASS_OPTIONS, check_task, mode_of
from celery_lockable.calls.route import serial_queue_of
from celery_lockable.compat.types import App, Task
from celery_lockable.model.task_class import class_option, guards_itself, is_lockable
from celery_lockable.task_locks import success

#: Another library, or the task itself, may have an attribute with one of these names.
_MAYBE_OURS = {"lock_key", "on_locked", "debounce_key", "debounce_max_wait", "max_deliveries", "head_start"}
_ONLY_OURS = CLASS_OPTIONS - _MAYBE_OURS | {"run_limits", "debounce_period", "concurrency_replace"}
_ONLY_OURS |= {"batch_arg", "keep_failed", "concurrency_on_failure", "concurrency_max_waiting"}


def check_for_workers(task: Task) -> None:
    """Refuse a LockableTask that no worker should start with. Callers may lack the settings that this looks at."""
    check_task(task)
    period = class_option(task, "lock_period")
    if mode_of(class_option(task, "lock_until")) == "succeeded" and period is not None and not callable(period):
        success.check_period(task, values.seconds(period, "lock_period"))


def task_faults(app: App) -> list[str]:
    """One sentence for each fault, which says what is wrong and what to do."""
    return [fault for task in _tasks_of(app) for fault in _faults_in(task) if fault]


def task_warnings(app: App) -> list[str]:
    """One sentence for each doubtful option. Tasks that share a warning, as through a base class, share a sentence."""
    tasks_by_words: dict[str, list[str]] = {}
    for task in _tasks_of(app):
        for words in _warnings_of(task):
            tasks_by_words.setdefault(words, []).append(task.name)
    return [
        f"{'Each of the tasks' if len(names) > 1 else 'The task'} {', '.join(names)} {words}"
        for words, names in tasks_by_words.items()
    ]


def _tasks_of(app: App) -> list[Task]:
    return [task for name, task in sorted(app.tasks.items()) if not name.startswith("celery.")]


def _faults_in(task: Task) -> Iterator[str | None]:
    yield _own_strategy(task)
    if is_lockable(task):
        yield from (f"The task {task.name} {it.words}" for it in mistakes_in(task) if it.is_certain)
        return
    if options := _set_among(task, _ONLY_OURS):
        yield f"The task {task.name} {_lacks_our_base(options)}"
    if listed_limits.is_in_rate_limit(task):  # for a LockableTask, check_task says this
        yield f"The task {task.name} stops its workers from starting: {listed_limits.NOT_IN_RATE_LIMIT}."


def _warnings_of(task: Task) -> list[str]:
    if is_lockable(task):
        return [mistake.words for mistake in mistakes_in(task) if not mistake.is_certain]
    has_another_library = getattr(type(task), "apply_async", None) is not celery.Task.apply_async
    if has_another_library or _set_among(task, _ONLY_OURS):
        return []
    options = ["debounce"] * has_debounce_for_a_period(task) + _set_among(task, _MAYBE_OURS)
    return [_lacks_our_base(options)] if options else []


def _set_among(task: Task, options: Iterable[str]) -> list[str]:
    return sorted(option for option in options if getattr(task, option, None) is not None)


def _lacks_our_base(options: list[str]) -> str:
    return f"sets {' and '.join(options)} but is not a LockableTask, so it runs unguarded; give it base=LockableTask."


def _own_strategy(task: Task) -> str | None:
    """Describe the fault if a guarded task replaces Celery's Strategy, which hands its messages to the pool.

    Only Celery's own strategy passes the messages through our guards.
    """
    if task.Strategy == celery.Task.Strategy:
        return None
    cause = f"The task {task.name} replaces Celery's Strategy, as celery-batches does, so"
    if is_lockable(task) and guards_itself(task):
        return f"{cause} a worker cannot hold its lock, concurrency key or run limits; use a Lock in its body instead."
    with suppress(Exception):  # a router may need the arguments of a real call
        if queue := serial_queue_of(task, (), {}):
            return f"{cause} the serial queue {queue!r} cannot run it in its turn; route it to another queue."
    return None
