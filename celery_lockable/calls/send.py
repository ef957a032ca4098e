"""Sending one call: work out its lock and lane, take the lock, publish."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from celery.app.task import Context
from celery.backends.rpc import RPCBackend
from celery.utils.functional import maybe_list
from kombu.utils.uuid import uuid

from celery_lockable import runtime, values
from celery_lockable.calls.duplicate import holders_result, ticket_suffix
from celery_lockable.calls.options import CallOptions, check_task, is_lockable, take_call_options
from celery_lockable.calls.retry import LANE_OPTIONS, LOCK_OPTIONS, completed, moved_keys
from celery_lockable.errors import ConfigurationError, LockableError, RedisUnavailable
from celery_lockable.limits.lane import LaneProducer
from celery_lockable.limits.lane_size import MessageTooLarge, SizeCheckingProducer
from celery_lockable.limits.protocol import Ending
from celery_lockable.limits.running import Grant, run_granted
from celery_lockable.limits.task_lock import CallLock, LockGuard
from celery_lockable.model.header import CALL_OPTIONS, HEADER, Header
from celery_lockable.model.timing import delay_of, longest_wait
from celery_lockable.outcome import Conflict, backend_for, call_on_locked, record_failure, report_rejection
from celery_lockable.store import Store
from celery_lockable.store.lease import new_token
from celery_lockable.store.server import describe
from celery_lockable.store.task_locks import Holder

logger = logging.getLogger(__name__)

#: With any of these, someone may wait on the call's own id or on what follows it.
_WORKFLOW_OPTIONS = ("task_id", "link", "link_error", "chain", "chord", "group_id")


class Call:
    """``publish`` is Celery's own way of sending it, and takes Celery's options."""

    def __init__(
        self,
        app: Any,
        name: str,
        task: Any,
        args: Sequence[Any] | None,
        kwargs: Mapping[str, Any] | None,
        options: dict[str, Any],
        publish: Callable[..., Any],
    ) -> None:
        self._app, self._name, self._task, self._publish = app, name, task, publish
        self._args, self._kwargs = args or (), kwargs or {}
        self._options = options
        self._settings = runtime.settings_for(app)
        self._retries: int = options.get("retries") or 0

    def send(self, *, may_be_eager: bool = False) -> Any:
        """Return an AsyncResult: the holder's if the call is a duplicate."""
        try:
            earlier = self._earlier_header()
            options = self._read_options(earlier)
            guarded = self._settings.enabled and (earlier or options.asks_for_guard)
            header = self._header(options, earlier) if guarded else None
        except Exception as error:
            return self._refuse(error)
        if header is None:
            return _marked(self._publish(**self._options), duplicate=False)

        lock, holder = self._admit(header, options, is_retry=bool(earlier or self._retries))
        if holder:
            return self._reject(header, holder, options.on_locked)
        if may_be_eager and self._app.conf.task_always_eager:
            return _marked(self._run_eagerly(header, lock), duplicate=False)
        try:
            result = self._send_with(header, _slot_to_keep(earlier, header))
        except BaseException as error:
            self._withdraw(header, lock, error)
            if isinstance(error, MessageTooLarge):
                return self._refuse(error)
            raise
        if lock:
            lock.sent()
        return _marked(result, duplicate=False)

    @property
    def _store(self) -> Store:
        return runtime.store_for(self._app)

    def _read_options(self, earlier: Header | None) -> CallOptions:
        given = take_call_options(self._options)
        if is_lockable(self._task):
            check_task(self._task)
        read = partial(CallOptions, self._name, self._task, self._args, self._kwargs)
        if earlier and self._settings.enabled:
            given = completed(given | moved_keys(self._task, earlier, read(given)), earlier)
        return read(given)

    def _refuse(self, error: Exception) -> Any:
        """Raise the error, but record it for a step of a workflow, where Celery would blame the step before."""
        if self._retries and not isinstance(error, ConfigurationError):  # LockableTask.retry lets only this kind out
            raise ConfigurationError(f"the retry of {self._name} cannot be keyed: {error!r}") from error
        if not self._continues_workflow():
            raise error
        task_id = str(self._options.get("task_id") or uuid())
        logger.error("Failed %s[%s] without sending it: %s: %s", self._name, task_id, type(error).__name__, error)
        record_failure(self._app, self._awaited_request(task_id), error)
        return _marked(self._result(task_id), duplicate=False)

    def _earlier_header(self) -> Header | None:
        """The header of the attempt that this call retries. A retry that was given new headers lacks it."""
        text = (self._options.get("headers") or {}).get(HEADER)
        if text is None and self._retries and self._task is not None:
            text = self._task.request.get(HEADER)
        header = Header.decode(text, self._name, self._options.get("task_id")) if text else None
        return header if header and (header.lock or header.lane or header.options is None) else None

    def _header(self, options: CallOptions, earlier: Header | None) -> Header:
        token = new_token()
        ticket = token + ticket_suffix(self._task, self._options)
        if earlier and LOCK_OPTIONS.isdisjoint(options.given):
            lock = earlier.lock and replace(earlier.lock, ticket=ticket)
        else:
            lock = options.lock(self._settings, ticket)
        if earlier and LANE_OPTIONS.isdisjoint(options.given):
            lane = earlier.lane and replace(earlier.lane, call=token, ticket=None)
        else:
            lane = options.lane(token)
        return Header(self._name, str(self._options.get("task_id") or uuid()), self._retries, lock, lane)

    def _admit(self, header: Header, options: CallOptions, *, is_retry: bool) -> tuple[CallLock | None, Holder | None]:
        """The lock that this call took, or who holds it."""
        if header.lock is None:
            return None, None
        header.lock.admitted = is_retry
        if is_retry and header.lock.mode != "finished" and LOCK_OPTIONS.isdisjoint(options.given):
            return None, None
        lock = CallLock(self._store, header, self._longest_wait(header))
        try:
            return lock, lock.admit(sending=True, heir_of="*" if is_retry else self._replaced_id())
        except RedisUnavailable as error:
            if not self._tolerates_outage():
                raise
            logger.warning("Sending %s[%s] unchecked, for the worker to check. %s", self._name, header.id, error)
            return None, None

    def _longest_wait(self, header: Header) -> float:
        assert header.lock is not None
        fields = {"expires": getattr(self._task, "expires", None), **self._options}
        return longest_wait(self._app, header.lock.period, fields)

    def _replaced_id(self) -> str:
        """The id of the running task, if this call replaces it and so may share its lock."""
        nesting = self._options.get("replaced_task_nesting")
        running = nesting and self._app.current_worker_task
        return running.request.id if running and nesting > running.request.replaced_task_nesting else ""

    def _continues_workflow(self) -> bool:
        """Whether Celery is sending the step after a task that has ended. An error here would fail that task."""
        running = self._app.current_worker_task
        if not running:
            return False
        body = running.request.chord or {}
        chord_body_id = (body.get("options") or {}).get("task_id")
        return bool(
            self._options.get("parent_id") == running.request.id
            or (chord_body_id and chord_body_id == self._options.get("task_id"))
        )

    def _tolerates_outage(self) -> bool:
        return self._settings.on_redis_error == "publish" or self._is_owed()

    def _is_owed(self) -> bool:
        """Whether it carries on work that was accepted earlier, and so must not be refused."""
        return self._retries > 0 or self._continues_workflow()

    def _send_with(self, header: Header, slot_token: str | None) -> Any:
        headers = {**(self._options.get("headers") or {}), HEADER: header.encode()}
        options = self._options | {"task_id": header.id, "headers": headers}
        if header.lane is None:
            return self._publish(**options)
        producer = options.pop("producer", None) or options.pop("publisher", None)
        if connection := options.pop("connection", None):
            producer = self._app.amqp.Producer(connection, auto_declare=False)
        with self._app.producer_or_acquire(producer) as real:
            if not slot_token and delay_of(self._app, options):  # it joins its lane at a worker, when it is due
                return self._publish(**options, producer=SizeCheckingProducer(self._settings, header, real))
            through_lane = LaneProducer(self._app, self._store, header, real, slot_token, owed=self._is_owed())
            return self._publish(**options, producer=through_lane)

    def _withdraw(self, header: Header, lock: CallLock | None, error: BaseException) -> None:
        try:
            if lock and lock.withdraw():
                backend_for(self._app, self._request(header.id)).mark_as_failure(header.id, error)
        except Exception as second:
            logger.warning(
                "Could not clean up after the failed publish of %s[%s]: %s", self._name, header.id, describe(second)
            )

    def _reject(self, header: Header, holder: Holder, on_locked: Any) -> Any:
        assert header.lock is not None
        conflict = Conflict(header.lock.key, holder.task_id, holder.ttl, tuple(self._args), dict(self._kwargs))
        awaited = header.id != holder.task_id and any(map(self._options.get, _WORKFLOW_OPTIONS))
        report_rejection(self._app, self._name, conflict, self._awaited_request(header.id) if awaited else None)
        if on_locked:
            call_on_locked(on_locked, conflict, has_caller=not self._continues_workflow())
        return _marked(holders_result(self._app, self._result(holder.task_id), header.lock.key, holder), duplicate=True)

    def _result(self, task_id: str) -> Any:
        return (self._app if self._task is None else self._task).AsyncResult(task_id)

    def _awaited_request(self, task_id: str) -> Context:
        """The request of a call that will not be sent, with the result backend made ready for its failure."""
        request = self._request(task_id)
        if isinstance(backend := backend_for(self._app, request), RPCBackend):
            with self._app.producer_or_acquire(self._options.get("producer")) as producer:
                backend.on_task_call(producer, task_id)  # declares the queue that the failure goes to
        return request

    def _request(self, task_id: str) -> Context:
        options = self._options
        return Context(
            {name: options.get(name) for name in ("chain", "chord", "group_index", "root_id", "parent_id")},
            id=task_id,
            task=self._name,
            args=self._args,
            kwargs=self._kwargs,
            group=options.get("group_id"),
            callbacks=maybe_list(options.get("link")),
            errbacks=maybe_list(options.get("link_error")),
            reply_to=options.get("reply_to") or self._app.thread_oid,
            ignore_result=options.get("ignore_result", getattr(self._task, "ignore_result", False)),
            delivery_info={},
        )

    def _run_eagerly(self, header: Header, lock: CallLock | None) -> Any:
        """Act as the worker too. Eager calls run where they are made, so no lane holds them back."""
        run = partial(self._publish, **self._options | {"task_id": header.id})
        if lock is None:
            return run()
        lock.sent()
        guard, grant = LockGuard(self._store, header, lambda: 0), Grant(header.id)
        try:
            guard.receive()
            guard.begin(grant, rerun=False)
            grant.finishers.clear()  # an eager retry runs after the body has raised, and keeps the lock
            return run_granted(grant, run)
        except BaseException as error:
            if not grant.entered:
                self._withdraw(header, lock, error)
            raise
        finally:
            with suppress(LockableError):
                guard.end(Ending.DIED)  # as no copy can follow, nothing is remembered


def _slot_to_keep(earlier: Header | None, header: Header) -> str | None:
    """A retry keeps the running attempt's slot. To change its lane or the limit, it must join as a new call does."""
    old, new = earlier.lane if earlier else None, header.lane
    return old.ticket if old and new and (old.key, old.limit) == (new.key, new.limit) else None


def _marked(result: Any, *, duplicate: bool) -> Any:
    if result is not None:  # another base class may return nothing
        result.duplicate = duplicate
    return result


def send_task(
    app: Any, name: str, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Any:
    """``app.send_task`` with the call options of a LockableTask, for a producer without the task's code.

    Without that code, a lock needs ``lock_key``.
    """
    publish = partial(app.send_task, name, args, kwargs)
    return Call(app, name, app.tasks.get(name), args, kwargs, options, publish).send()


def carry_options(sender: str, body: Any, headers: dict[str, Any], properties: dict[str, Any], **_: Any) -> None:
    """On ``before_task_publish``: move call options that reached Celery unread into the header, for the worker.

    Celery leaves them among the message's properties, which RabbitMQ drops.
    """
    if not CALL_OPTIONS.isdisjoint(properties):
        given = {name: properties.pop(name) for name in CALL_OPTIONS.intersection(properties)}
        options = {
            name: value.total_seconds() if isinstance(value, timedelta) else values.as_text(value)
            for name, value in given.items()
            if value is not None and name != "on_locked"
        }
        fields = headers if "id" in headers else body
        header = Header.decode(headers.get(HEADER), sender, fields["id"])  # task_routes adds options after ours
        retries = fields.get("retries") or 0
        if header and header.retries != retries:  # a retry by a task that is no LockableTask, with the old header
            options = completed(options, header)
            header.lock = header.lock if LOCK_OPTIONS.isdisjoint(options) else None
            header.lane = header.lane if LANE_OPTIONS.isdisjoint(options) else None
        headers[HEADER] = replace(header or Header(sender, fields["id"], retries), options=options).encode()
