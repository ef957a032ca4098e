"""Keeps OpenTelemetry's spans and Sentry's check-ins right. Neither library is imported here, or needed."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from uuid import uuid4

from celery.exceptions import Ignore, TaskRevokedError
from celery.result import AsyncResult

from celery_lockable import signals
from celery_lockable.compat.types import Task
from celery_lockable.errors import ArgumentsDiffer, TaskLocked
from celery_lockable.model.header import HEADER, Header

#: The module in which OpenTelemetry's instrumentation of Celery keeps each task's open spans.
_SPANS = "opentelemetry.instrumentation.celery.utils"
#: The headers that Sentry puts on a tick of beat.
_MONITOR, _CHECK_IN = "sentry-monitor-slug", "sentry-monitor-check-in-id"
#: The message of the error with which a call is revoked for a newer one.
REPLACED = "replaced by a newer call"


def describe_run(task: Task, waited: float) -> None:
    """Put the call's lock, lane and wait on OpenTelemetry's span of this run."""
    if _SPANS in sys.modules and (header := Header.decode(task.request.get(HEADER), task.name, task.request.id)):
        span = sys.modules["opentelemetry.trace"].get_current_span()
        span.set_attribute("celery_lockable.waited_seconds", waited)
        for name, part in (("lock_key", header.lock), ("lane", header.lane)):
            if part:
                span.set_attribute(f"celery_lockable.{name}", part.key)


class _SpansByThread:
    """A task's open spans. OpenTelemetry keeps them by task id, which the callers of a burst or a batch share."""

    def __init__(self, spans: dict[object, object]) -> None:
        self._spans = spans

    def _own(self, key: tuple[str, bool]) -> object:
        _, is_publish = key
        return (*key, threading.get_ident()) if is_publish else key

    def __setitem__(self, key: tuple[str, bool], span: object) -> None:
        self._spans[self._own(key)] = span

    def get(self, key: tuple[str, bool], default: object = None) -> object:
        return self._spans.get(self._own(key), default)

    def pop(self, key: tuple[str, bool], default: object = None) -> object:
        return self._spans.pop(self._own(key), default)


def publish(name: str, send: Callable[..., AsyncResult], /, **options: Any) -> AsyncResult:
    """Have Celery ``send`` a call of the task ``name``, and end OpenTelemetry's span if that raises.

    Celery then sends no ``after_task_publish``, so the span would stay open, as the parent of the caller's later work.
    Old releases of the instrumentation keep their spans in another way, and are left alone.
    """
    spans: Any = sys.modules.get(_SPANS)
    if not (hasattr(spans, "retrieve_context") and (task := spans.retrieve_task_from_sender({"sender": name}))):
        return send(**options)
    if isinstance(shared := vars(task).setdefault(spans.CTX_KEY, {}), dict):
        setattr(task, spans.CTX_KEY, _SpansByThread(shared))
    try:
        return send(**options)
    except BaseException as error:
        if found := spans.retrieve_context(task, options["task_id"], is_publish=True):
            spans.detach_context(task, options["task_id"], is_publish=True)
            _, activation, _ = found
            activation.__exit__(*((None, None, None) if isinstance(error, Ignore) else sys.exc_info()))
        raise


def close_check_in(headers: Mapping[str, Any] | None, error: BaseException | None = None) -> None:
    """Close Sentry's check-in for a tick of beat that will not run. It is "ok" if another call does the tick's work."""
    if headers and _MONITOR in headers and headers.get(_CHECK_IN) and (crons := sys.modules.get("sentry_sdk.crons")):
        is_duplicate = isinstance(error, TaskLocked) and not isinstance(error, ArgumentsDiffer)
        is_replaced = isinstance(error, TaskRevokedError) and str(error) == REPLACED
        status = "ok" if error is None or is_duplicate or is_replaced else "error"
        config = headers.get("sentry-monitor-config")
        close = partial(crons.capture_checkin, headers[_MONITOR], headers[_CHECK_IN], status, monitor_config=config)
        signals.call_receivers.get(lambda call: call())(close)


def with_new_check_in(headers: dict[str, Any]) -> dict[str, Any]:
    """Return the headers for a tick that joins a burst or a batch, whose run then reports a check-in of its own.

    Only one caller's headers reach that run, so each tick's own check-in must be closed as the tick is stored.
    """
    if not headers.get(_CHECK_IN):
        return headers
    new = {_CHECK_IN: uuid4().hex}
    return headers | new | {"headers": (headers.get("headers") or {}) | new}  # Sentry reads its nested copy


def keep_check_in_open(task: Task) -> None:
    """Leave the check-in to the call's next run. Sentry would take a back-off for a retry, and that for an error."""
    if task.request.headers:
        task.request.headers.pop(_MONITOR, None)
