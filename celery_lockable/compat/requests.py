"""Celery's ``Request``, and the worker's lists of requests."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from billiard.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from celery import signals
from celery.exceptions import Ignore, Reject, Retry
from celery.worker import state
from celery.worker.request import Request

from celery_lockable.compat import shutdown
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.types import Message

#: The attribute that tells how the body itself ended, on an error that came after it: see ``running.run_traced``.
BODY_ENDING = "lockable_body_ending"
_ENDINGS = ("on_success", "on_failure")


def is_revoked(task_id: str) -> bool:
    """Whether this worker knows that the call is revoked or has expired."""
    return task_id in state.revoked


def count_reserved() -> int:
    """How many requests wait for the pool or run in it."""
    return len(state.reserved_requests)


def count_active() -> int:
    return len(state.active_requests)


def was_handed_back(message: Message) -> bool:
    """Whether the task or the worker gave the message back on purpose. ``GuardedRequest.forget`` records this."""
    return bool(vars(message).get("lockable_handed_back"))


def note_error(message: Message, error: BaseException) -> None:
    """Note that the message's call has failed for good, unless the message is delivered again."""
    vars(message).setdefault("lockable_error", error)


def error_of(message: Message) -> BaseException | None:
    return vars(message).get("lockable_error")


def has_succeeded(message: Message) -> bool:
    """Whether the body of the message's call has returned, whatever became of its result."""
    return bool(vars(message).get("lockable_succeeded"))


def before_a_kill_is_recorded(message: Message, action: Callable[[], None]) -> None:
    """Have ``action`` called if a death or a hard time limit fails the call, before Celery tells anyone of that."""
    vars(message)["lockable_on_kill"] = action


def is_plain(request: Any) -> bool:
    """Whether Celery runs the request by itself, with no delivery of ours."""
    return "lockable_delivery" not in vars(request.message)


def in_the_pool() -> list[Any]:
    """The requests that wait for the pool or run in it, apart from guarded ones."""
    found = {*list(state.reserved_requests), *list(state.active_requests)}
    return [request for request in found if is_plain(request)]


def is_in_the_pool(request: object) -> bool:
    return request in state.reserved_requests or request in state.active_requests


def forget_internal_errors() -> None:
    """Free a task's slot if Celery fails to record its failure. Only prefork would report that such a task ended."""
    signals.task_internal_error.connect(_leave_the_pool)


def _leave_the_pool(request: object, **_: object) -> None:
    """Stop counting a request as reserved or active. ``request`` is the dict that Celery's tracer was given."""
    for each in in_the_pool():
        if each.request_dict is request:
            state.active_requests.discard(each)
            state.reserved_requests.discard(each)


def on_finish(request: Any, hear: Callable[[object], None]) -> None:
    """Have ``hear`` called once the pool has finished with the request. Call this before the pool gets the request."""

    def finish(name: str, *args: object, **kwargs: object) -> object:
        for each in _ENDINGS:  # they point back at the request, which would keep its message in memory
            vars(request).pop(each, None)
        try:
            return getattr(request, name)(*args, **kwargs)
        finally:
            hear(request)

    for name in _ENDINGS:
        setattr(request, name, partial(finish, name))


class GuardedRequest:
    """A request of Celery's that goes to ``execute``, instead of straight to the pool, when a pool slot is free."""

    def __init__(self, request: Any, execute: Callable[[], None]) -> None:
        self.raw = request
        self.id: str = request.id
        self.acks_late = bool(request.task.acks_late)
        self._on_ack, self._on_reject, self._requeued = request._on_ack, request.on_reject, False
        if isinstance(request.message, LocalMessage):
            # Celery would put these off until its loop next turns, which under the solo pool is after the task.
            self._on_ack, self._on_reject = request.message.ack_log_error, request.message.reject_log_error
        request._on_ack, request.on_reject = self._ack, self._reject
        request.execute_using_pool = lambda pool, **_: execute()
        self._on_failure, request.on_failure = request.on_failure, self._note_failure
        self._on_success, request.on_success = request.on_success, self._note_success
        self._on_timeout, request.on_timeout = request.on_timeout, self._note_timeout
        self._announce_cancelled, request._announce_cancelled = request._announce_cancelled, self._note_cancel
        self._raised_reject = False

    def _note_cancel(self, **options: object) -> object:
        """Mark the request as cancelled first. Celery does so last, and so not at all if the result backend raises."""
        self.raw._already_cancelled = True
        return self._announce_cancelled(**options)

    def _note_failure(self, info: ExceptionInfo, *args: object, **kwargs: object) -> object:
        """Note how the task has ended, which may be no failure. Only this hook can tell ``Reject`` from a death."""
        self._raised_reject = issubclass(info.type, Reject)
        error = info.exception.exc if isinstance(info.exception, ExceptionWithTraceback) else info.exception
        body_ending = vars(info).get(BODY_ENDING) or vars(error).get(BODY_ENDING)
        if body_ending == "returned":
            vars(self.raw.message)["lockable_succeeded"] = True
        elif not (body_ending or self._goes_on_after(error) or self.id in state.revoked):
            note_error(self.raw.message, error)
            is_requeued = self.acks_late and self.raw.task.reject_on_worker_lost
            is_death = isinstance(error, (WorkerLostError, SystemExit)) and not is_requeued
            if is_death or isinstance(error, TimeLimitExceeded):  # prefork reports a time limit here first
                self._note_kill()
        return self._on_failure(info, *args, **kwargs)

    def _note_kill(self) -> None:
        if action := vars(self.raw.message).pop("lockable_on_kill", None):
            action()

    def _goes_on_after(self, error: BaseException) -> bool:
        """Whether Celery takes this error for something other than a failure."""
        task, retries = self.raw.task, self.raw.request_dict.get("retries") or 0
        if isinstance(error, (WorkerLostError, SystemExit)) and getattr(task, "retry_on_worker_lost", False):
            return task.max_retries is None or retries < task.max_retries
        return isinstance(error, (Retry, Ignore, Terminated))

    def _note_success(self, outcome: tuple[object, ...], **kwargs: object) -> object:
        has_failed = outcome[0]
        vars(self.raw.message)["lockable_succeeded"] = not has_failed
        return self._on_success(outcome, **kwargs)

    def _note_timeout(self, soft: bool, timeout: float) -> object:
        if soft:
            return self._on_timeout(soft, timeout)
        note_error(self.raw.message, TimeLimitExceeded(timeout))
        self._note_kill()
        try:
            return self._on_timeout(soft, timeout)
        except Exception:  # Celery stores the failure first, so a full backend would have the call run again and again
            task = self.raw.task
            if getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout):
                self.raw.acknowledge()
            raise

    def _ack(self, log: logging.Logger, errors: object) -> None:
        """Mark the request as acknowledged first. Celery does so last, and a gevent worker can hang in between."""
        self.raw.acknowledged = True
        self._on_ack(log, errors)

    def _reject(self, log: logging.Logger, errors: object, requeue: bool = False) -> None:
        self._requeued = requeue
        self._on_reject(log, errors, requeue)

    def __str__(self) -> str:
        return str(self.raw.humaninfo())

    def submit_to(self, pool: object) -> None:
        """Have Celery call ``pool.apply_async``. It raises TaskRevokedError if the request is revoked."""
        Request.execute_using_pool(self.raw, pool)

    def requeue_unless_revoked(self) -> None:
        if self.id not in state.revoked:
            self.raw.reject(requeue=True)

    @property
    def will_be_redelivered(self) -> bool:
        return self._requeued or not self.raw.acknowledged

    @property
    def was_cancelled(self) -> bool:
        """Whether the worker stopped the body, as it does in a cold shutdown."""
        return bool(self.raw._already_cancelled)

    def forget(self) -> None:
        """Take the request off the worker's lists, and note for ``was_handed_back`` how it ended.

        Celery may still hold the request, so unhook it from this object, and its body can be freed at once.
        """
        forget(self.raw)
        self.raw._on_ack, self.raw.on_reject = self._on_ack, self._on_reject
        del self.raw.on_failure, self.raw.on_success, self.raw.on_timeout, self.raw._announce_cancelled
        was_stopped = self.was_cancelled or shutdown.is_cold() or self.raw.time_start is None
        vars(self.raw.message)["lockable_handed_back"] = self._raised_reject or was_stopped

    def count_as_reserved(self, reserved: bool) -> None:
        if reserved:
            state.task_reserved(self.raw)
        else:
            state.reserved_requests.discard(self.raw)


def forget(request: Any) -> None:
    """Take a request off the worker's lists. Unlike ``task_ready``, it leaves another delivery of the same id alone."""
    state.reserved_requests.discard(request)
    if state.requests.get(request.id) is request:
        state.task_ready(request)
