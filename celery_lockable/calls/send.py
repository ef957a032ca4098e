"""Sending one call: work out its lock and lane, take the lock, publish."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import time
from typing import Any

from celery import Celery
from celery.app.task import Context
from celery.backends.base import Backend
from celery.backends.rpc import RPCBackend
from celery.result import AsyncResult
from celery.signals import before_task_publish
from celery.utils.functional import maybe_list
from kombu.utils.uuid import uuid

from celery_lockable import runtime
from celery_lockable.calls.duplicate import holders_result, ticket_suffix
from celery_lockable.calls.options import check_task, take_call_options
from celery_lockable.calls.retry import LANE_OPTIONS, LOCK_OPTIONS, completed, moved_keys
from celery_lockable.calls.route import queue_for, serial_queue_of
from celery_lockable.calls.second_call_options import AllOptions
from celery_lockable.compat.brokers import when_published
from celery_lockable.compat.types import App, Producer, Task
from celery_lockable.errors import ArgumentsDiffer, ConfigurationError, LockableError, RedisUnavailable, TaskLocked
from celery_lockable.limits.protocol import Duplicate, FoundDuplicate, Holder, Outgoing, Sending, Start
from celery_lockable.limits.running import Grant, run_granted
from celery_lockable.model.header import HEADER, WORKFLOW_ORDER, CallPart, Header
from celery_lockable.model.message import delay_of
from celery_lockable.model.second_calls import Circumstances, Debounce, group_of
from celery_lockable.model.task_class import is_lockable
from celery_lockable.model.verdicts import Ending, Granted
from celery_lockable.outcome import Conflict, backend_for, call_on_locked, record_failure, report_rejection
from celery_lockable.scheduled_calls import scheduled_sending
from celery_lockable.scheduled_calls.shared_sending import OutgoingToShare, WrongId
from celery_lockable.scheduler import Scheduler
from celery_lockable.scheduler.batches import Batch
from celery_lockable.store import Store
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import new_token
from celery_lockable.store.refusals import MessageTooLarge
from celery_lockable.task_locks import joining, likely_duplicates, success, task_lock, task_lock_sending

logger = logging.getLogger(__name__)

#: With any of these, someone may wait on the call's own id or on what follows it.
_WORKFLOW_OPTIONS = ("task_id", "link", "link_error", "chain", "chord", "group_id")
#: With any of these a call may be a retry, a replacement or a workflow's later step. It may then share a lock or
#: outlast an outage.
_FOLLOW_UP_OPTIONS = frozenset({"task_id", "retries", "parent_id", "replaced_task_nesting"})
#: If a burst changes this often while a call is being added to it, a worker adds the call instead.
_TRIES_AT_AN_ID = 5
_OWN_CONNECTION = frozenset({"producer", "publisher", "connection"})

#: The kinds of limit, in the order in which they see a call. Each returns the call's limit of its kind, if it has one.
_KINDS: Sequence[Callable[[Sending], Outgoing | None]] = (task_lock_sending.for_call, scheduled_sending.for_call)


class Call:
    """One call that is being sent. ``publish`` is Celery's own way of sending it, and takes Celery's options."""

    def __init__(
        self,
        app: App,
        name: str,
        task: Task | None,
        args: Sequence[object] | None,
        kwargs: Mapping[str, object] | None,
        options: dict[str, Any],
        publish: Callable[..., AsyncResult],
    ) -> None:
        self._app, self._name, self._task, self._publish = app, name, task, publish
        self._args, self._kwargs = args or (), kwargs or {}
        self._options = options
        self._settings = runtime.settings_for(app)
        self._retries: int = options.get("retries") or 0
        self._batch: Batch | None = None

    def send(self, *, may_be_eager: bool = False, publishes_plainly: bool = False) -> AsyncResult:
        """Send the call, and return its AsyncResult, or the holder's if the call is a duplicate.

        ``publishes_plainly`` says that ``publish`` is Celery's own ``apply_async``, and no other base class's.
        """
        self._publishes_plainly = publishes_plainly
        try:
            earlier = self._earlier_header()
            options = self._read_options(earlier)
            guarded = self._settings.enabled and (earlier or options.asks_for_guard)
            if guarded and self._task is None and options.locks_until_success:  # only a worker can compare arguments
                return _marked(self._publish(**self._options, **options.given), duplicate=False)
            header = self._header(options, earlier) if guarded else None
        except Exception as error:
            return self._refuse(error)
        if header is None:
            return _marked(self._publish(**self._options), duplicate=False)

        is_eager = may_be_eager and self._app.conf.task_always_eager
        if header.replaces and not is_eager:
            self._note_order(header)
        if not is_eager and (shared := header.debounce or self._batch):
            return self._share(self._sending(header, earlier, options), shared)
        return self._send_under_limits(header, earlier, options, is_eager=is_eager)

    def _send_under_limits(
        self, header: Header, earlier: Header | None, options: AllOptions, *, is_eager: bool
    ) -> AsyncResult:
        """Ask each of the call's limits, and then publish, run eagerly or reject the call. Undo a failed send."""
        is_ordinary = self._settings.on_redis_error == "raise" and _FOLLOW_UP_OPTIONS.isdisjoint(self._options)
        may_ask_first = header.lock and is_ordinary and not header.lock.keeps
        if header.lock and may_ask_first and (duplicate := likely_duplicates.check(self._store, header.lock.key)):
            return self._reject(header, duplicate, options, is_eager=is_eager)
        sending = self._sending(header, earlier, options) if header.has_limits else None
        limits = [limit for kind in _KINDS if sending and (limit := kind(sending))]
        asked: list[Outgoing] = []
        try:
            duplicate = self._store.run(_ask(limits, asked)) if limits else None
            if duplicate is None and self._may_reuse_a_failed_id(header):
                success.forget_failure(self._app, self._request(header.id))
            if duplicate is None and is_eager:
                return _marked(self._run_eagerly(header, asked), duplicate=False)
            result = None if duplicate else self._publish_under(header, [it.intercept for it in limits if it.intercept])
        except FoundDuplicate as found:
            duplicate = found.duplicate
        except BaseException as error:
            self._undo(header, asked, error)
            if isinstance(error, MessageTooLarge):
                return self._refuse(error)
            raise
        if duplicate:
            if asked:
                self._undo(header, asked, TaskLocked(duplicate.key, duplicate.holder.task_id))
            return self._reject(header, duplicate, options, is_eager=is_eager)
        producer = (
            None if sending and sending.is_stored else self._options.get("producer") or self._options.get("publisher")
        )
        when_published(producer, partial(self._on_published, header, asked))
        return _marked(result, duplicate=False)

    def _may_reuse_a_failed_id(self, header: Header) -> bool:
        lock = (header.then or header).lock
        return bool(lock and lock.keeps and self._options.get("task_id") and not self._retries)

    def _on_published(self, header: Header, limits: list[Outgoing], error: BaseException | None) -> None:
        """Tell each limit that the call was sent, or undo them all if the publish failed."""
        if error:
            return self._undo(header, limits, error)
        for limit in limits:
            self._store.run(limit.on_sent())

    def _note_order(self, header: Header) -> None:
        """Write the time of sending, on Redis's clock, into the header of a call that replaces others.

        Such a call may reach Redis late: after a countdown, or as a later step of a workflow. Every step of a workflow
        gets the time of the first.
        """
        options, store = self._options, self._store
        header.order = (options.get("headers") or {}).get(WORKFLOW_ORDER)
        later_steps, delay = (
            [*(options.get("chain") or ()), *filter(None, [options.get("chord")])],
            delay_of(self._app, options),
        )
        if delay or (later_steps and not header.order):
            try:
                lane = header.lane.key if delay and header.lane else None
                sent = store.run(Scheduler(store).time_of_sending(lane, header.id, delay))
            except RedisUnavailable:
                if not (self._settings.on_redis_error == "publish" or self._continues_workflow()):
                    raise
                sent = int(time() * 1e6)
            header.order = header.order or sent
        for step in later_steps:
            step_options = step.setdefault("options", {})
            step_options["headers"] = {**(step_options.get("headers") or {}), WORKFLOW_ORDER: header.order}

    def _share(self, sending: Sending, part: Debounce | Batch) -> AsyncResult:
        """Add the call to its burst or its batch. Failing that, as in a tolerated outage, publish it for a worker."""
        outgoing = OutgoingToShare(sending, part)
        try:
            for tries_left in reversed(range(_TRIES_AT_AN_ID)):
                header = outgoing.next_try(is_last=not tries_left)
                try:
                    result = self._publish_under(header, [outgoing.intercept])
                except WrongId:
                    self._result(header.id)  # dropping this ends the subscription that Celery has made for that id
                    continue
                result = result if outgoing.task_id == header.id else self._result(outgoing.task_id)
                return _marked(result, duplicate=outgoing.task_id != sending.header.id)
        except RedisUnavailable:
            if not sending.tolerates_outage():
                raise
        return _marked(self._publish_under(sending.header, []), duplicate=False)

    @property
    def _store(self) -> Store:
        return runtime.store_for(self._app)

    @property
    def _ignores_result(self) -> bool:
        return bool(self._options.get("ignore_result", getattr(self._task, "ignore_result", False)))

    def _read_options(self, earlier: Header | None) -> AllOptions:
        given = take_call_options(self._options)
        if is_lockable(self._task):
            check_task(self._task)
        read = partial(AllOptions, self._name, self._task, self._args, self._kwargs)
        if earlier and self._settings.enabled:
            given = completed(given | moved_keys(self._task, earlier, read(given)), earlier)
        return read(given)

    def _refuse(self, error: Exception) -> AsyncResult:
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
        return header if header and (header.has_limits or header.options is None) else None

    def _header(self, options: AllOptions, earlier: Header | None) -> Header:
        token, limits = new_token(), options.run_limits()
        ticket = token + ticket_suffix(self._task, self._options)
        if earlier and LOCK_OPTIONS.isdisjoint(options.given):
            lock = earlier.lock and replace(earlier.lock, ticket=ticket)
        else:
            lock = options.lock(self._settings, ticket)
            if lock and earlier and earlier.lock and earlier.lock.key == lock.key:  # it is still the accepted call
                lock.since, lock.digest = earlier.lock.since, earlier.lock.digest
        lane = earlier.lane if earlier and LANE_OPTIONS.isdisjoint(options.given) else options.lane()
        task_id = str(self._options.get("task_id") or uuid())
        header = Header(self._name, task_id, self._retries, lock, lane, sent_at=round(time(), 6), limits=limits)
        if earlier and earlier.retries == self._retries:  # a back-off is the same attempt again
            header.back_offs = earlier.back_offs + 1
        if not (earlier or self._retries) and options.answers_second_calls:
            options.answer_second_calls(header, self._circumstances())
        keeps_head_start = earlier and "head_start" not in options.given
        header.head_start = earlier.head_start if earlier and keeps_head_start else options.head_start(header)
        if (items_at := options.check_items()) is not None and not (earlier or self._retries):
            self._batch = options.batch(header, items_at, self._circumstances())
            header.items_at = items_at if self._batch else None
        if (
            lane
            or header.debounce
            or self._batch
            or (limits and not (self._task and serial_queue_of(self._task, self._args, self._options)))
        ):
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

    def _sending(self, header: Header, earlier: Header | None, options: AllOptions) -> Sending:
        return Sending(
            self._app,
            self._store,
            header,
            {"expires": getattr(self._task, "expires", None), **self._options},
            earlier,
            is_retry=bool(earlier or self._retries),
            names_lock=not LOCK_OPTIONS.isdisjoint(options.given),
            replaces=self._replaced_id,
            is_already_accepted=lambda: self._retries > 0 or earlier is not None or self._continues_workflow(),
            may_be_made_first=self._may_be_made_first,
        )

    def _may_be_made_first(self) -> bool:
        """Whether Celery may make the message before the lock is taken. No user's code may see a rejected call.

        Nor may a result backend be told to expect the result first. In an outage, Celery would then block for 20 s and
        raise an error of its own, where the lock raises RedisUnavailable at once.
        """
        app, options = self._app, self._options
        return (
            self._publishes_plainly
            and len(before_task_publish.receivers) == 1  # our own
            and type(app).send_task is Celery.send_task
            and _OWN_CONNECTION.isdisjoint(options)
            and (self._ignores_result or type(app.backend).on_task_call is Backend.on_task_call)
            and not app.conf.task_always_eager
        )

    def _replaced_id(self) -> str:
        """The id of the running task, if this call replaces it and so may share its lock."""
        nesting = self._options.get("replaced_task_nesting")
        running = nesting and self._app.current_worker_task
        return running.request.id if running and nesting > running.request.replaced_task_nesting else ""

    def _continues_workflow(self) -> bool:
        """Whether Celery is sending a workflow's next step. An error here would fail the task that has just ended."""
        running = self._app.current_worker_task
        if not running:
            return False
        body = running.request.chord or {}
        chord_body_id = (body.get("options") or {}).get("task_id")
        return bool(
            self._options.get("parent_id") == running.request.id
            or (chord_body_id and chord_body_id == self._options.get("task_id"))
        )

    def _publish_under(self, header: Header, intercepts: list[Callable[[Producer], Producer]]) -> AsyncResult:
        """Publish the call with this header, through a producer that each of ``intercepts`` has wrapped."""
        headers = {**(self._options.get("headers") or {}), HEADER: header.encode()}
        options: dict[str, Any] = self._options | {"task_id": header.id, "headers": headers}
        if not intercepts:
            return self._publish(**options)
        given = options.pop("producer", None) or options.pop("publisher", None)
        if connection := options.pop("connection", None):
            given = self._app.amqp.Producer(connection, auto_declare=False)
        with self._app.producer_or_acquire(given) as producer:
            for intercept in intercepts:
                producer = intercept(producer)
            return self._publish(**options, producer=producer)

    def _undo(self, header: Header, asked: list[Outgoing], error: BaseException) -> None:
        """Give back what an unsent call took. Fail its id if a duplicate's caller was given that id meanwhile."""
        while asked:
            try:
                if self._store.run(asked.pop().undo()):
                    backend_for(self._app, self._request(header.id)).mark_as_failure(header.id, error)
            except Exception as second:
                cause = describe(second)
                logger.warning(
                    "Could not clean up after the failed publish of %s[%s]: %s", self._name, header.id, cause
                )

    def _reject(self, header: Header, duplicate: Duplicate, options: AllOptions, *, is_eager: bool) -> AsyncResult:
        """Report a duplicate and return its holder's result. A joining call whose own id is awaited is sent instead."""
        key, holder = duplicate
        likely_duplicates.note(self._store, duplicate)
        conflict = Conflict(key, holder.task_id, holder.ttl, tuple(self._args), dict(self._kwargs))
        awaited = header.id != holder.task_id and any(map(self._options.get, _WORKFLOW_OPTIONS))
        if header.lock and success.has_other_arguments(header.lock, holder):
            request = self._awaited_request(header.id) if awaited else None
            report_rejection(self._app, self._name, conflict, request, ArgumentsDiffer)
            if not self._continues_workflow():
                raise ArgumentsDiffer(key, holder.task_id)
            return _marked(self._result(header.id), duplicate=True)
        if awaited and header.joins and joining.may_wait_for(holder, self._senders()):
            result = self._send_under_limits(
                joining.header_for(header, holder, new_token()), None, options, is_eager=False
            )
            joining.announce(header, key, holder)
            call_on_locked(options.on_locked, conflict, has_caller=not self._continues_workflow())
            return _marked(result, duplicate=True)
        if awaited and is_eager and holder.state == "succeeded" and options.on_locked != "raise":
            return _marked(self._share_eagerly(header, holder, conflict, options), duplicate=True)
        report_rejection(self._app, self._name, conflict, self._awaited_request(header.id) if awaited else None)
        if options.on_locked:
            call_on_locked(options.on_locked, conflict, has_caller=not self._continues_workflow())
        result, keeps = self._result(holder.task_id), bool(header.lock and header.lock.keeps)
        return _marked(holders_result(self._app, self._store, result, key, holder, may_be_marked=keeps), duplicate=True)

    def _share_eagerly(self, header: Header, holder: Holder, conflict: Conflict, options: AllOptions) -> AsyncResult:
        """End an eager call with the result of the holder's success, as a worker ends a joined call."""
        assert header.lock
        joining.announce(header, conflict.key, holder)
        call_on_locked(options.on_locked, conflict, has_caller=not self._continues_workflow())
        grant = Grant(header.id)
        grant.shared = self._store.run(success.share(self._app, header.lock, holder))
        return run_granted(grant, self._publish, **self._options | {"task_id": header.id})

    def _senders(self) -> tuple[object, ...]:
        """The ids of the task that sends this call, and of its root."""
        running = self._app.current_worker_task
        senders = (running.request.id, running.request.root_id) if running else ()
        return (*senders, self._options.get("parent_id"), self._options.get("root_id"))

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

    def _run_eagerly(self, header: Header, asked: list[Outgoing]) -> AsyncResult:
        """Run the call here, and hold its lock as a worker would. No lane holds back an eager call."""
        run = partial(self._publish, **self._options | {"task_id": header.id})
        if not (
            header.lock and any(isinstance(limit, task_lock_sending.OutgoingLock) and limit.taken for limit in asked)
        ):
            return run()
        store, lock, grant = (
            self._store,
            task_lock.RunLock(self._app, self._store, header, header.lock),
            Grant(header.id),
        )
        for limit in asked:
            store.run(limit.on_sent())
        try:
            store.run(lock.take_over())
            if isinstance(store.run(lock.reserve(Start(self._name, acks_late=False))), Granted):
                lock.commit(grant)
            if not header.lock.keeps:  # any other lock is held through the hooks too
                grant.after_body.clear()
            return run_granted(grant, run)
        finally:
            if grant.entered:  # an error from the body is no failed send
                asked.clear()
            with suppress(LockableError):
                store.run(lock.release(Ending.DIED))  # as no copy can follow, nothing is remembered


async def _ask(limits: list[Outgoing], asked: list[Outgoing]) -> Duplicate | None:
    """Ask each limit in turn, and add those that let the call through to ``asked``."""
    for limit in limits:
        if isinstance(answer := await limit.on_send(), Duplicate):
            return answer
        asked.append(limit)
    return None


def _marked(result: AsyncResult, *, duplicate: bool) -> AsyncResult:
    """Set the result's ``duplicate`` attribute, and return the result."""
    if result is not None:  # another base class may return nothing
        result.duplicate = duplicate
    return result
