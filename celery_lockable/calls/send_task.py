"""``send_task``: a guarded call from a process that may lack the task's code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, overload

from celery.result import AsyncResult

from celery_lockable import values
from celery_lockable.calls.class_mistakes import warn_if_unguarded
from celery_lockable.calls.options import LockUntil, OnLocked, Replace
from celery_lockable.calls.send import Call
from celery_lockable.compat.types import App
from celery_lockable.model.task_class import is_lockable


# Type checkers see only this signature. A TypedDict for `**options` would refuse Celery's options and the user's.
@overload  # type: ignore[misc]
def send_task(
    app: App,
    name: str,
    args: Sequence[object] | None = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    lock: values.Duration | None = ...,
    lock_until: LockUntil | None = ...,
    lock_key: values.Key | None = ...,
    lock_bypass: bool | None = ...,
    on_locked: OnLocked | None = ...,
    concurrency_key: values.Key | None = ...,
    concurrency_limit: int | None = ...,
    concurrency_replace: Replace | None = ...,
    debounce_period: values.Duration | None = ...,
    debounce_key: values.Key | None = ...,
    debounce_max_wait: values.Duration | None = ...,
    head_start: values.Duration | None = ...,
    **options: Any,
) -> AsyncResult: ...
def send_task(
    app: App,
    name: str,
    args: Sequence[object] | None = None,
    kwargs: Mapping[str, object] | None = None,
    **options: Any,
) -> AsyncResult:
    """``app.send_task`` with the call options of a LockableTask, for a producer without the task's code.

    Without that code, a lock needs ``lock_key``.
    """
    if is_lockable(task := app.tasks.get(name)):
        warn_if_unguarded(task, options)
    publish = partial(app.send_task, name, args, kwargs)
    return Call(app, name, task, args, kwargs, options, publish).send()
