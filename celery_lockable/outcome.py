"""Report and record a call that will not run, so that nothing is left waiting for it."""

from __future__ import annotations

import logging
from base64 import b64decode, b64encode
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from time import time
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from celery import states
from celery.app.task import Context
from celery.backends.base import Backend, DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.canvas import Signature
from celery.utils.functional import maybe_list
from kombu.utils.encoding import str_to_bytes

from celery_lockable import signals, tracing
from celery_lockable.compat.hooks import call_errbacks_through
from celery_lockable.compat.types import App
from celery_lockable.errors import TaskLocked
from celery_lockable.store.failures import describe

logger = logging.getLogger(__name__)

_LARGEST_PACKED_RESULT = 8192


@dataclass(frozen=True)
class Conflict:
    """What ``on_locked`` is told of a rejected call."""

    key: str
    task_id: str  #: the holder's
    ttl: float  #: seconds until the lock lapses, unless it is renewed or freed
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Callback(NamedTuple):
    """A call of ``on_locked``, or of one failure's errbacks."""

    name: Hashable  #: the same for all calls of the same code
    call: Callable[[], object]


_collected: ContextVar[list[Callback] | None] = ContextVar("celery_lockable_callbacks", default=None)


@contextmanager
def collecting_callbacks() -> Iterator[list[Callback]]:
    """Collect this thread's callbacks in a list, instead of calling them. It is for threads that record many calls."""
    callbacks: list[Callback] = []
    token = _collected.set(callbacks)
    try:
        yield callbacks
    finally:
        _collected.reset(token)


def _call_or_collect(name: Hashable, call: Callable[[], object]) -> None:
    if (collected := _collected.get()) is None:
        call()
    else:
        collected.append(Callback(name, call))


def report_rejection(
    app: App, name: str, conflict: Conflict, skipped: Context | None, error: type[TaskLocked] = TaskLocked
) -> None:
    """Log and signal a rejected call. If someone may wait on its own id, pass it as ``skipped``, and it is failed."""
    if skipped is not None:  # first, as a worker calls this again if the result backend fails
        record_failure(app, skipped, error(conflict.key, conflict.task_id))
    signals.call_rejected.send(sender=name, conflict=conflict)
    if skipped is None:
        logger.info("Rejected a call of %s: the lock %r is held by task %r", name, conflict.key, conflict.task_id)
        return
    logger.info("Skipped %s[%s]: the lock %r is held by task %r", name, skipped.id, conflict.key, conflict.task_id)
    signals.call_skipped.send(sender=name, conflict=conflict, task_id=skipped.id)


def call_on_locked(
    on_locked: Callable[[Conflict], object] | str | None, conflict: Conflict, *, has_caller: bool
) -> None:
    """Run the ``on_locked`` option. With no caller to catch its exception, log that, or another task would fail."""
    if on_locked == "raise":
        if has_caller:
            raise TaskLocked(conflict.key, conflict.task_id)
    elif callable(on_locked):
        if has_caller:
            on_locked(conflict)
        else:
            _call_or_collect(repr(on_locked), partial(_call_and_log, on_locked, conflict))


def _call_and_log(on_locked: Callable[[Conflict], object], conflict: Conflict) -> None:
    try:
        on_locked(conflict)
    except Exception:
        logger.exception("on_locked failed for the lock %r", conflict.key)


def backend_for(app: App, request: Context) -> Backend:
    """The task's result backend. Inside :func:`collecting_callbacks`, its errbacks are collected too."""
    backend = getattr(app.tasks.get(request.task), "backend", app.backend)
    if _collected.get() is not None:
        call_errbacks_through(backend, _call_or_collect)
    return backend


def _stored(app: App, request: Context) -> Mapping[str, Any]:
    """What the result backend has under the call's id. It is empty if there is no telling."""
    backend = backend_for(app, request)
    is_unreadable = request.ignore_result or isinstance(backend, (DisabledBackend, RPCBackend))
    return {} if is_unreadable else backend.get_task_meta(request.id, cache=False)


def stored_state(app: App, request: Context) -> str | None:
    """The call's state in the result backend, or None if there is no telling."""
    return _stored(app, request).get("status")


def has_result(app: App, request: Context) -> bool | None:
    """Whether the result backend says that the call has ended, or None if there is no telling."""
    state = stored_state(app, request)
    return None if state is None else state in states.READY_STATES


def stored_error(app: App, request: Context) -> BaseException | None:
    """The call's error, if the result backend says that it has failed."""
    stored = _stored(app, request)
    if stored.get("status") != states.FAILURE:
        return None
    return error if isinstance(error := stored["result"], BaseException) else Exception(error)


def result_time(app: App, request: Context) -> float | None:
    """The Unix time at which the call's result was stored, or None if it has none or there is no telling."""
    stored = _stored(app, request)
    return unix_time(stored.get("date_done")) if stored.get("status") in states.READY_STATES else None


def pack_result(backend: Backend, value: object) -> str:
    """Encode a result as text, with the backend's serializer. Return "" if it is large or cannot be encoded."""
    with suppress(Exception):
        data = str_to_bytes(backend.encode([backend.encode_result(value, states.SUCCESS)]))
        return b64encode(data).decode() if len(data) <= _LARGEST_PACKED_RESULT else ""
    return ""


def unpack_result(backend: Backend, text: str) -> object:
    return backend.decode(b64decode(text))[0]


def later_steps_of(request: Context) -> list[str]:
    """The task ids of the call's links, and of the later steps of its chain."""
    options = (signature.get("options") or {} for signature in _each([request.callbacks, request.chain]))
    return [each["task_id"] for each in options if each.get("task_id")]


def unix_time(date_done: object) -> float:
    """Return the latest Unix time that ``date_done`` could stand for, or the present if the backend gave none.

    A database may store it in UTC or in local time, and may cut off the fraction of a second.
    """
    try:
        moment = datetime.fromisoformat(str(date_done))
    except ValueError:
        return time()
    exact = max(moment.timestamp(), moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp())
    return exact if moment.microsecond else exact + 1


def record_failure(app: App, request: Context, error: BaseException, state: str = states.FAILURE) -> None:
    """Fail the call and all that would have followed it."""
    backend = backend_for(app, request)
    stored = not request.ignore_result or getattr(app.tasks.get(request.task), "store_errors_even_if_ignored", False)
    backend.mark_as_failure(request.id, error, request=request, store_result=stored, call_errbacks=False, state=state)
    # Celery fails a chord's body and a chain's plain steps, but not links, nor the tasks inside later groups.
    body = request.chord or {}
    after_body = _inside(body) if body else []
    ended = [request]
    for signature in _each([request.callbacks, request.chain, after_body]):
        options = signature.get("options") or {}
        if task_id := options.get("task_id"):
            follower = Context(id=task_id, task=signature["task"], reply_to=options.get("reply_to"))
            backend.store_result(task_id, error, state, request=follower)
            ended.append(follower)
    if body_id := (body.get("options") or {}).get("task_id"):
        ended.append(Context(id=body_id, task=body["task"]))
    _send_endings(app, ended, error, state)
    tracing.close_check_in(vars(request), error)
    if request.errbacks:
        alone = Context(vars(request), chord=None, chain=None)
        try:
            backend.mark_as_failure(request.id, error, request=alone, store_result=False, state=state)
        except Exception:  # an errback that takes three arguments may run right here
            logger.exception("An errback of task %r failed", request.id)


def _inside(signature: Signature) -> list[object]:
    """The signatures that this one contains or links to."""
    options = signature.get("options") or {}
    parts = (signature.get("kwargs") or {}) if signature.get("subtask_type") else {}
    return [parts.get("tasks"), parts.get("header"), parts.get("body"), options.get("link"), options.get("chain")]


def _each(signatures: object) -> Iterator[Signature]:
    """Every signature in these nested lists, and every signature inside those."""
    for signature in maybe_list(signatures) or ():
        if isinstance(signature, Mapping):
            yield signature
            yield from _each(_inside(signature))
        else:
            yield from _each(signature)


#: For an app that runs a worker: that worker's name, and whether it sends task events, which monitors can turn on.
_workers: WeakKeyDictionary[App, tuple[str, Callable[[], bool]]] = WeakKeyDictionary()


def follow_worker(app: App, hostname: str, sends_events: Callable[[], bool]) -> None:
    """Note that this app runs a worker, so that our events carry its name and follow its setting for task events."""
    _workers[app] = (hostname, sends_events)


def _send_endings(app: App, requests: Sequence[Context], error: BaseException, state: str) -> None:
    """Send Celery's event for each call, so that monitors show its ending, if this worker or app sends task events.

    An operator's revocation is always sent, as that process cannot see whether workers were started with ``-E``.
    """
    hostname, sends_events = _workers.get(app, (None, lambda: app.conf.worker_send_task_events))
    revoked = state == states.REVOKED
    if not (revoked or sends_events() or app.conf.task_send_sent_event):
        return
    fields: dict[str, object]
    if revoked:
        kind, fields = "task-revoked", {"terminated": False, "signum": None, "expired": str(error) == "expired"}
    else:
        kind, fields = "task-failed", {"exception": repr(error), "traceback": ""}
    try:
        with app.events.default_dispatcher(hostname) as dispatcher:
            for request in requests:
                if getattr(app.tasks.get(request.task), "send_events", True):
                    dispatcher.send(kind, uuid=request.id, name=request.task, **fields)
    except Exception as failure:
        logger.warning("Could not send the event %s for task %r: %s", kind, requests[0].id, describe(failure))
