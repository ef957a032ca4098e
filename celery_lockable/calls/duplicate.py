"""The result that a duplicate gets: its holder's, which may be ignored, or may have expired."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from celery import states
from celery.result import AsyncResult, EagerResult

from celery_lockable.compat.types import App, Task
from celery_lockable.errors import TaskLocked
from celery_lockable.store.task_locks import Holder

_IGNORED, _STORED = "-ignored", "-stored"

#: A result with fewer seconds than this to live is fetched at once, as it could be gone when the caller asks for it.
_NEARLY_GONE = 5


def ticket_suffix(task: Task | None, options: Mapping[str, object]) -> str:
    """A call that overrides its task's ``ignore_result`` says so in its lock's ticket, which duplicates can read."""
    ignored = options.get("ignore_result")
    if ignored is None or bool(ignored) == bool(getattr(task, "ignore_result", False)):
        return ""
    return _IGNORED if ignored else _STORED


def holders_result(app: App, result: AsyncResult, key: str, holder: Holder) -> AsyncResult:
    """``result`` is a new AsyncResult with the holder's id."""
    by_default = getattr(app.tasks.get(holder.task_name), "ignore_result", False)
    result.ignored = holder.ticket.endswith(_IGNORED) or (bool(by_default) and not holder.ticket.endswith(_STORED))
    if not result.ignored and holder.result_ttl is not None and holder.result_ttl < _NEARLY_GONE:
        with suppress(Exception):  # the call does not need the backend; `get` will report its trouble
            if result.state == states.PENDING:  # else `result` has kept what it fetched
                return EagerResult(holder.task_id, TaskLocked(key, holder.task_id), states.FAILURE)
    return result
