"""A guarded message in a worker's hands, and the request that Celery makes of it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from time import time
from typing import Protocol

from celery import states
from celery.exceptions import NotRegistered, TaskRevokedError
from kombu.exceptions import DecodeError

from celery_lockable import signals
from celery_lockable.compat import requests, shutdown
from celery_lockable.compat.consumer import Consumer
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.requests import GuardedRequest, note_error
from celery_lockable.compat.types import App, Message
from celery_lockable.limits.protocol import Start
from celery_lockable.limits.running import SharedResult
from celery_lockable.model.header import HEADER, Header
from celery_lockable.model.message import fields_of, request_in, seconds_until, was_just_returned
from celery_lockable.outcome import backend_for, has_result, record_failure
from celery_lockable.store.commands import BlockingCall, Service
from celery_lockable.store.failures import REDIS_ERRORS, describe
from celery_lockable.worker.lifecycle import Event
from celery_lockable.worker.publisher import Publisher

logger = logging.getLogger(__name__)


class PoolTurns(Protocol):
    """How requests take turns with the scheduler's calls: see ``taker``."""

    def queue_request(self, request: object, message: Message) -> bool: ...

    def on_request_end(self, request: object) -> None: ...


class HeldMessage:
    """A delivery's message and its Celery request, with all that the delivery asks of Celery or the broker.

    ``record_later`` retries a write to the result backend until it works. Any thread may call it.
    """

    request: GuardedRequest
    start: Start

    def __init__(
        self,
        message: Message,
        header: Header | None,
        receive: Callable[[Message], None],
        *,
        app: App,
        consumer: Consumer,
        publisher: Publisher,
        record_later: Callable[[Callable[[], object]], None],
        turns: PoolTurns,
    ) -> None:
        self._app, self._message, self._header, self._receive = app, message, header, receive
        self._consumer, self._publisher, self._record_later = consumer, publisher, record_later
        self._turns, self.is_started = turns, bool(self.start_token)
        fields = fields_of(message)
        self.task_name, self.task_id = str(fields.get("task")), str(fields.get("id"))
        #: False for a message of a serial queue, or one that skipped the broker.
        self.takes_prefetch = not isinstance(message, LocalMessage)
        self.is_bound = self._is_forgotten = False
        self._arrived_at, self._waited = time(), 0.0
        #: Count the message as reserved: until Celery has a request, it does not know that a pool slot is needed.
        self._stop_counting = consumer.count_as_reserved()

    def __str__(self) -> str:
        return f"{self.task_name}[{self.task_id}]"

    @property
    def start_token(self) -> str | None:
        """The token that names this start of the call, or None if the scheduler has not started it."""
        return self._header.call.token if self._header and self._header.call else None

    def bind(self, request: object, on_pool_slot: Callable[[], None]) -> None:
        if not (self.is_bound or self._is_forgotten):
            self.is_bound, self.request = True, GuardedRequest(request, on_pool_slot)
            self.start = Start(str(self.request), self.request.acks_late)
            self._stop_counting()

    def show_header(self) -> None:
        """Give the task the header as this worker has completed it. A retry starts from that header."""
        if self._header:
            self.request.set_header(HEADER, self._header.for_task().encode())

    def give_to_celery(self) -> Event | None:
        """Pass the message to Celery. Return the event to report if Celery did not take it."""
        try:
            self._consumer.to_celery(self._message)
        except Exception as error:
            for_now = self.is_bound or isinstance(error, REDIS_ERRORS) or shutdown.is_cold()
            if not shutdown.is_cold():  # by then Celery may have dropped its pool
                logger.exception("Celery could not take a message, which is %s", "requeued" if for_now else "rejected")
            note_error(self._message, error)
            return Event.CELERY_FAILED_FOR_NOW if for_now else Event.CELERY_FAILED_FOR_GOOD
        if self.is_bound or self._is_forgotten:
            return None
        self._fail_later_steps()
        if not requests.is_revoked(self.task_id):  # which an expired call is too
            is_known = self.task_name in self._app.tasks
            unreadable = DecodeError("Celery could not read its message; the worker's log says why")
            note_error(self._message, unreadable if is_known else NotRegistered(self.task_name))
        return Event.DISCARDED

    def give_to_pool(self) -> None:
        self.request.count_as_reserved(True)
        # A call that the scheduler has started has had its turn.
        if self.is_started or not self._turns.queue_request(self.request.raw, self._message):
            self._consumer.to_pool(self.request.raw)

    def leave_pool(self) -> None:
        if self.is_bound and not self.is_started:
            self._turns.on_request_end(self.request.raw)

    def stop_counting(self) -> None:
        """With ``worker_disable_prefetch``, let the worker fetch another message while this one waits."""
        self._stop_counting()
        if self.is_bound and self._consumer.fetches_only_when_idle:
            self.request.count_as_reserved(False)

    def is_revoked(self) -> bool:
        try:
            if revoked := self.request.check_revoked():
                self._fail_later_steps()
            return revoked
        except Exception:  # Celery found it revoked or expired, and the result backend failed to record that
            self._record_later(self.request.check_revoked)
            self.request.acknowledge()
            return True

    def _fail_later_steps(self) -> None:
        """If the call is revoked, fail the later steps of its workflow. Celery itself fails only its chord."""
        header, request = self._header, request_in(self._message)
        if header and request and requests.is_revoked(self.task_id):
            request.chord = None
            self._record_later(partial(record_failure, self._app, request, TaskRevokedError("revoked"), states.REVOKED))

    def store_if_missing(self, shared: SharedResult) -> BlockingCall[None]:
        """Return the work that stores a joined call's result if it is missing. Celery gives up after a refusal."""
        app, request = self._app, request_in(self._message)

        def store() -> None:
            if not request or has_result(app, request):
                return
            backend = backend_for(app, request)
            if shared.is_error:
                record_failure(app, request, backend.exception_to_python(shared.value))
            else:
                backend.mark_as_done(request.id, shared.value, request=request)

        return BlockingCall(Service.BACKEND, store, until_it_works=True)

    def announce_start(self) -> None:
        if signals.run_started.receivers or signals.run_ended.receivers:
            waited = time() - ((self._header and self._header.sent_at) or self._arrived_at)
            until_eta = seconds_until(self._app, fields_of(self._message).get("eta"))
            self._waited = max(waited if until_eta is None else min(waited, -until_eta), 0.0)
            signals.run_started.send(sender=self.task_name, task_id=self.task_id, waited=self._waited)

    def announce_end(self, seconds: float) -> None:
        if signals.run_ended.receivers:
            signals.run_ended.send(sender=self.task_name, task_id=self.task_id, waited=self._waited, seconds=seconds)

    @property
    def was_just_returned(self) -> bool:
        return was_just_returned(self._message)

    def publish_again(self) -> BlockingCall[None]:
        return self._publisher.publish_again(self._message, self._consumer.queue_of(self._message))

    def after_failed_return(self, error: Exception) -> Callable[[], None]:
        """Return what makes a new delivery of this same message. A requeue would count towards its delivery limit."""
        logger.warning("Could not put %s back in its queue, so it stays in this worker: %s", self, describe(error))
        return partial(self._receive, self._message)

    def ack(self) -> None:
        self._settle(self._message.ack)

    def reject(self, *, requeue: bool) -> None:
        self._settle(partial(self._message.reject, requeue=requeue))

    def forget(self) -> None:
        self._stop_counting()
        self.leave_pool()
        if self.is_bound:
            self.request.forget()
            del self.request
        self.is_bound, self._is_forgotten = False, True
        del self._message

    def _settle(self, settle: Callable[[], None]) -> None:
        try:
            settle()
        except Exception as error:
            logger.warning(
                "Could not settle a message with the broker, which will deliver it again: %s", describe(error)
            )
