"""The result that a duplicate gets: its holder's, which may be ignored, or may have expired."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from celery import states
from celery.result import EagerResult

from celery_lockable import runtime
from celery_lockable.errors import TaskLocked
from celery_lockable.model.header import HEADER, Header
from celery_lockable.store.task_locks import Holder, TaskLock

_IGNORED, _STORED = "-ignored", "-stored"

#: A result with fewer seconds than this to live is fetched at once, as it could be gone when the caller asks for it.
_NEARLY_GONE = 5


def ticket_suffix(task: Any, options: Mapping[str, Any]) -> str:
    """A call that overrides its task's ``ignore_result`` says so in its lock's ticket, which duplicates can read."""
    ignored = options.get("ignore_result")
    if ignored is None or bool(ignored) == bool(getattr(task, "ignore_result", False)):
        return ""
    return _IGNORED if ignored else _STORED


def holders_result(app: Any, result: Any, key: str, holder: Holder) -> Any:
    """``result`` is a new AsyncResult with the holder's id."""
    by_default = getattr(app.tasks.get(holder.task_name), "ignore_result", False)
    result.ignored = holder.ticket.endswith(_IGNORED) or (bool(by_default) and not holder.ticket.endswith(_STORED))
    if not result.ignored and holder.result_ttl is not None and holder.result_ttl < _NEARLY_GONE:
        with suppress(Exception):  # the call does not need the backend; `get` will report its trouble
            if result.state == states.PENDING:  # else `result` has kept what it fetched
                return EagerResult(holder.task_id, TaskLocked(key, holder.task_id), states.FAILURE)
    return result


def note_result_expiry(task: Any, task_id: str, state: str | None = None, **_: Any) -> None:
    """On ``task_postrun``: if a period will outlast its task's result, tell the lock when the result expires."""
    text = task.request.get(HEADER)
    if not text or state not in states.READY_STATES or not runtime.settings_for(task.app).enabled:
        return
    header = Header.decode(text, task.name, task_id)
    if header and header.lock and header.lock.mode == "period":
        for_failures = task.app.conf.get("result_failure_expires") if state == states.FAILURE else None
        seconds = task.backend.prepare_expires(for_failures, float)  # None stands for result_expires
        if seconds and seconds < header.lock.period:
            TaskLock(runtime.store_for(task.app), header.lock.key).note_result_expiry(task_id, seconds)
