"""Sends one call: writes its header, takes its task lock, and publishes it or gives it to the scheduler."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import time
from typing import Any

from celery.app.task import Context
from celery.backends.rpc import RPCBackend
from celery.result import AsyncResult
from celery.utils.functional import maybe_list
from kombu.utils.uuid import uuid

from celery_lockable import runtime, tracing
from celery_lockable.calls import retry
from celery_lockable.calls.class_checks import check_task
from celery_lockable.calls.duplicate import holders_result, ticket_suffix
from celery_lockable.calls.options import CallOptions, take_call_options
from celery_lockable.compat.brokers import when_published
from celery_lockable.compat.types import App, Producer, Task
from celery_lockable.errors import ArgumentsDiffer, ConfigurationError, RedisUnavailable, TaskLocked
from celery_lockable.limits.running import Grant, run_granted
from celery_lockable.limits.sending import Sending, continues_workflow
from celery_lockable.model.header import HEADER, WORKFLOW_ORDER, CallPart, Header
from celery_lockable.model.message import delay_of
from celery_lockable.model.routes import queue_for, serial_queue_of
from celery_lockable.model.second_calls import Circumstances, Debounce, group_of
from celery_lockable.model.task_class import is_lockable
from celery_lockable.outcome import Conflict, backend_for, call_on_locked, record_failure, report_rejection
from celery_lockable.scheduled_calls.scheduled_sending import OutgoingCall, OutgoingToShare, WrongId
from celery_lockable.scheduler import Scheduler
from celery_lockable.scheduler.batches import Batch
from celery_lockable.store import Store
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import new_token
from celery_lockable.store.refusals import MessageTooLarge
from celery_lockable.task_locks import joining, success
from celery_lockable.task_locks.claims import Holder
from celery_lockable.task_locks.task_lock_sending import FoundDuplicate, OutgoingLock, note_rejection, reject_again

logger = logging.getLogger(__name__)

#: With any of these, someone may wait on the call's own id or on what follows it.
_WORKFLOW_OPTIONS = ("task_id", "link", "link_error", "chain", "chord", "group_id")
#: With any of these a call may be a retry, a replacement or a workflow's later step. It may then share a lock or
#: outlast an outage.
_FOLLOW_UP_OPTIONS = frozenset({"task_id", "retries", "parent_id", "replaced_task_nesting"})
#: If a burst changes this often while a call is being added to it, a worker adds the call instead.
_TRIES_AT_AN_ID = 5


class Call:
    """One call that is being sent. ``publish`` is Celery's own way of sending it, and takes Celery's options.

    ``is_plain`` says that ``publish`` is Celery's own ``apply_async``, and no other base class's.
    """

    def __init__(
        self,
        app: App,
        name: str,
        task: Task | None,
        args: Sequence[object] | None,
        kwargs: Mapping[str, object] | None,
        options: dict[str, Any],
        publish: Callable[..., AsyncResult],
        *,
        is_eager: bool = False,
        is_plain: bool = False,
    ) -> None:
        self._app, self._name, self._task, self._args, self._kwargs = app, name, task, args or (), kwargs or {}
        self._options, self._publish, self._is_eager, self._is_plain = options, publish, is_eager, is_plain
        self._settings = runtime.settings_for(app)
        self._retries: int = options.get("retries") or 0
        self._ignores_result = bool(options.get("ignore_result", getattr(task, "ignore_result", False)))
        #: The header of the attempt that this call retries.
        self._earlier: Header | None = None
        self._batch: Batch | None = None

    def send(self) -> AsyncResult:
        """Send the call, and return its AsyncResult, or the holder's if the call is a duplicate."""
        try:
            return self._send()
        except Exception as error:
            tracing.close_check_in(self._options.get("headers"), error)
            raise

    def _send(self) -> AsyncResult:
        try:
            ours = self._read_options()
            is_guarded = self._settings.enabled and (self._earlier or ours.asks_for_guard)
            if is_guarded and self._task is None and ours.locks_until_success:  # only a worker can compare arguments
                return _marked(self._publish(**self._options, **ours.given))
            header = self._header(ours) if is_guarded else None
        except Exception as error:
            return self._refuse(error)
        if header is None:
            return _marked(self._publish(**self._options))
        if not header.has_limits:
            return _marked(self._run_here(header) if self._is_eager else self._publish_under(header))
        if header.replaces and not self._is_eager:
            self._note_order(header)
        if not self._is_eager and (shared := header.debounce or self._batch):
            return self._share(self._sending(header), shared)
        if holder := self._holder_just_seen(header):
            return self._reject(header, holder, ours)
        return self._send_guarded(header, ours)

    def _send_guarded(self, header: Header, ours: CallOptions) -> AsyncResult:
        """Take any task lock, and then publish, run eagerly or reject the call. Undo a failed send."""
        call = self._sending(header)
        lock = header.lock and OutgoingLock(call, header.lock, is_plain=self._is_plain and not self._is_eager)
        try:
            if lock:
                lock.take(is_named=not retry.LOCK_OPTIONS.isdisjoint(ours.given))
            if (
                (part := (header.then or header).lock)
                and part.keeps
                and self._options.get("task_id")
                and not self._retries
            ):
                success.forget_failure(self._app, self._request(header.id))
            if self._is_eager:  # no lane holds back an eager call
                run = partial(self._run_here, header)
                return _marked(lock.run_eagerly(run) if lock else run())
            interceptor = OutgoingCall(call) if header.call else lock if lock and lock.layout else None
            result = self._publish_under(header, interceptor.intercept if interceptor else None)
        except FoundDuplicate as found:
            holder = found.holder
        except BaseException as error:
            if lock:
                self._on_published(header, lock, error)
            if isinstance(error, MessageTooLarge):
                return self._refuse(error)
            raise
        else:
            if lock:
                producer = None if call.is_stored else self._options.get("producer") or self._options.get("publisher")
                when_published(producer, partial(self._on_published, header, lock))
            return _marked(result)
        return self._reject(header, holder, ours)  # outside the `except`, or users' tracebacks would show our exception

    def _publish_under(self, header: Header, intercept: Callable[[Producer], Producer] | None = None) -> AsyncResult:
        """Publish the call with this header, through a producer that any ``intercept`` has wrapped."""
        headers = {**(self._options.get("headers") or {}), HEADER: header.encode()}
        options: dict[str, Any] = self._options | {"task_id": header.id, "headers": headers}
        publish = partial(tracing.publish, self._name, self._publish)
        if not intercept:
            return publish(**options)
        given = options.pop("producer", None) or options.pop("publisher", None)
        if connection := options.pop("connection", None):
            given = self._app.amqp.Producer(connection, auto_declare=False)
        with self._app.producer_or_acquire(given) as producer:
            return publish(**options, producer=intercept(producer))

    def _run_here(self, header: Header) -> AsyncResult:
        """Have Celery run an eager call. It needs no header, as no worker sees it."""
        return self._publish(**self._options | {"task_id": header.id})

    def _on_published(self, header: Header, lock: OutgoingLock, error: BaseException | None) -> None:
        """Confirm the lock. After an error, free it, and fail the call's id if a duplicate was given that."""
        if not error:
            return lock.confirm()
        try:
            if lock.undo():
                backend_for(self._app, self._request(header.id)).mark_as_failure(header.id, error)
        except Exception as second:
            cause = describe(second)
            logger.warning("Could not clean up after the failed publish of %s[%s]: %s", self._name, header.id, cause)

    # The header

    def _read_options(self) -> CallOptions:
        """Take our options out of Celery's, and lay them over the task's and any earlier attempt's."""
        self._earlier = retry.earlier_header(self._name, self._task, self._options)
        given = take_call_options(self._options)
        if is_lockable(self._task):
            check_task(self._task)
        read = partial(CallOptions, self._name, self._task, self._args, self._kwargs)
        if self._earlier and self._settings.enabled:
            given = retry.completed(given | retry.moved_keys(self._task, self._earlier, read(given)), self._earlier)
        return read(given)

    def _header(self, ours: CallOptions) -> Header:
        token, task_id = new_token(), str(self._options.get("task_id") or uuid())
        ticket = token + ticket_suffix(self._task, self._options)
        header = Header(self._name, task_id, self._retries, sent_at=round(time(), 6), limits=ours.run_limits())
        is_first_attempt = not (self._earlier or self._retries)
        if self._earlier:
            retry.carry_over(self._earlier, header, ours, self._settings, ticket)
        else:
            header.lock, header.lane = ours.lock(self._settings, ticket), ours.lane()
            if is_first_attempt and ours.answers_second_calls:
                ours.answer_second_calls(header, self._circumstances())
            header.head_start = ours.head_start(header)
        if (items_at := ours.check_items()) is not None and is_first_attempt:
            self._batch = ours.batch(header, items_at, self._circumstances())
            header.items_at = items_at if self._batch else None
        # A serial queue's owner waits for run limits itself, so there they need no scheduler.
        waits_for_limits = header.limits and self._task and not serial_queue_of(self._task, self._args, self._options)
        if header.lane or header.debounce or self._batch or waits_for_limits:
            header.call = CallPart(token)
        return header

    def _circumstances(self) -> Circumstances:
        app, task, options = self._app, self._task, self._options
        running = app.current_worker_task

        def serial_queue() -> str | None:
            queue = queue_for(task, self._args, options) if task else str(options.get("queue", ""))
            return queue if self._settings.is_serial(queue) else None

        return Circumstances(
            is_in_a_workflow=any(map(options.get, _WORKFLOW_OPTIONS)),
            is_delayed=bool(options.get("countdown") or options.get("eta")),
            is_eager=bool(task and app.conf.task_always_eager),
            ignores_result=self._ignores_result,
            group=group_of(options.get("group_id"), options.get("chain")),
            parent=str(options.get("parent_id") or (running and running.request.id) or ""),
            serial_queue=serial_queue if self._settings.serial_queues else lambda: None,
            backend=lambda: task.backend if task else app.backend,
        )

    def _note_order(self, header: Header) -> None:
        """Write the time of sending, on Redis's clock, into the header of a call that replaces others.

        Such a call may reach Redis late: after a countdown, or as a later step of a workflow. Every step of a workflow
        gets the time of the first.
        """
        options, store = self._options, self._store
        header.order = (options.get("headers") or {}).get(WORKFLOW_ORDER)
        later_steps = [*(options.get("chain") or ()), *filter(None, [options.get("chord")])]
        delay = delay_of(self._app, options)
        if delay or (later_steps and not header.order):
            try:
                lane = header.lane.key if delay and header.lane else None
                sent = store.run(Scheduler(store).time_of_sending(lane, header.id, delay))
            except RedisUnavailable:
                if not self._sending(header).tolerates_outage():
                    raise
                sent = int(time() * 1e6)
            header.order = header.order or sent
        for step in later_steps:
            step_options = step.setdefault("options", {})
            step_options["headers"] = {**(step_options.get("headers") or {}), WORKFLOW_ORDER: header.order}

    # A call that is not sent as itself

    def _share(self, sending: Sending, part: Debounce | Batch) -> AsyncResult:
        """Add the call to its burst or its batch. Failing that, as in a tolerated outage, publish it for a worker."""
        outgoing = OutgoingToShare(sending, part)
        try:
            for tries_left in reversed(range(_TRIES_AT_AN_ID)):
                header = outgoing.next_try(is_last=not tries_left)
                try:
                    result = self._publish_under(header, outgoing.intercept)
                except WrongId:
                    self._result(header.id)  # dropping this ends the subscription that Celery has made for that id
                    continue
                result = result if outgoing.task_id == header.id else self._result(outgoing.task_id)
                return _marked(result, duplicate=outgoing.task_id != sending.header.id)
        except RedisUnavailable:
            if not sending.tolerates_outage():
                raise
        return _marked(self._publish_under(sending.header))

    def _holder_just_seen(self, header: Header) -> Holder | None:
        """Return the holder of a lock that has just rejected another call, if it must reject this one too."""
        is_ordinary = self._settings.on_redis_error == "raise" and _FOLLOW_UP_OPTIONS.isdisjoint(self._options)
        lock = header.lock
        return reject_again(self._store, lock.key) if lock and is_ordinary and not lock.keeps else None

    def _reject(self, header: Header, holder: Holder, ours: CallOptions) -> AsyncResult:
        """Report a duplicate and return its holder's result. A joining call whose own id is awaited is sent instead."""
        app, lock, has_caller = self._app, header.lock, not continues_workflow(self._app, self._options)
        assert lock
        note_rejection(self._store, lock.key, holder)
        conflict = Conflict(lock.key, holder.task_id, holder.ttl, tuple(self._args), dict(self._kwargs))
        is_awaited = header.id != holder.task_id and any(map(self._options.get, _WORKFLOW_OPTIONS))
        differs = success.has_other_arguments(lock, holder)
        if is_awaited and not differs and header.joins and joining.may_wait_for(holder, self._senders()):
            result = self._send_guarded(joining.header_for(header, holder, new_token()), ours)
            joining.announce(header, lock.key, holder)
            call_on_locked(ours.on_locked, conflict, has_caller=has_caller)
            return _marked(result, duplicate=True)
        if is_awaited and not differs and self._is_eager and holder.state == "succeeded" and ours.on_locked != "raise":
            joining.announce(header, lock.key, holder)  # it ends with the holder's result, as a joined call would
            call_on_locked(ours.on_locked, conflict, has_caller=has_caller)
            grant = Grant(header.id)
            grant.shared = success.result_of(app, lock, holder)
            return _marked(run_granted(grant, self._run_here, header), duplicate=True)
        skipped = self._awaited_request(header.id) if is_awaited else None
        report_rejection(app, self._name, conflict, skipped, ArgumentsDiffer if differs else TaskLocked)
        if differs and has_caller:
            raise ArgumentsDiffer(lock.key, holder.task_id)
        if differs:
            return _marked(self._result(header.id), duplicate=True)
        tracing.close_check_in(self._options.get("headers"))
        call_on_locked(ours.on_locked, conflict, has_caller=has_caller)
        return _marked(holders_result(app, self._store, self._result(holder.task_id), lock, holder), duplicate=True)

    def _senders(self) -> tuple[object, ...]:
        """The ids of the task that sends this call, and of its root."""
        running = self._app.current_worker_task
        senders = (running.request.id, running.request.root_id) if running else ()
        return (*senders, self._options.get("parent_id"), self._options.get("root_id"))

    def _refuse(self, error: Exception) -> AsyncResult:
        """Raise the error, but record it for a step of a workflow, where Celery would blame the step before."""
        if self._retries and not isinstance(error, ConfigurationError):  # LockableTask.retry lets only this kind out
            raise ConfigurationError(f"the retry of {self._name} cannot be keyed: {error!r}") from error
        if not continues_workflow(self._app, self._options):
            raise error
        task_id = str(self._options.get("task_id") or uuid())
        logger.error("Failed %s[%s] without sending it: %s: %s", self._name, task_id, type(error).__name__, error)
        record_failure(self._app, self._awaited_request(task_id), error)
        return _marked(self._result(task_id))

    # The call as others need to see it

    @property
    def _store(self) -> Store:
        return runtime.store_for(self._app)

    def _sending(self, header: Header) -> Sending:
        own = {"expires": getattr(self._task, "expires", None), "ignore_result": self._ignores_result}
        return Sending(self._app, self._store, header, own | self._options, self._earlier)

    def _result(self, task_id: str) -> AsyncResult:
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
            ignore_result=self._ignores_result,
            delivery_info={},
        )


def _marked(result: AsyncResult, *, duplicate: bool = False) -> AsyncResult:
    """Set the result's ``duplicate`` attribute, and return the result."""
    if result is not None:  # another base class may return nothing
        result.duplicate = duplicate
    return result
