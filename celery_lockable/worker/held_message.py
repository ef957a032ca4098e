"""A guarded message in a worker's hands, and the request that Celery makes of it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from time import time

from celery import states
from celery.exceptions import NotRegistered, TaskRevokedError
from kombu.exceptions import DecodeError

from celery_lockable import signals
from celery_lockable.compat import requests, shutdown
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.requests import GuardedRequest, note_error
from celery_lockable.compat.types import Message
from celery_lockable.limits.protocol import Start
from celery_lockable.limits.running import SharedResult
from celery_lockable.model.header import HEADER, Header
from celery_lockable.model.message import fields_of, request_in, seconds_until, was_just_returned
from celery_lockable.outcome import backend_for, has_result, record_failure
from celery_lockable.store.commands import BlockingCall, Service
from celery_lockable.store.failures import REDIS_ERRORS, describe
from celery_lockable.worker.lifecycle import Event
from celery_lockable.worker.publisher import settle
from celery_lockable.worker.taker import Taker
from celery_lockable.worker.worker import Worker

logger = logging.getLogger(__name__)


class HeldMessage:
    """A delivery's message and its Celery request, with all that the delivery asks of Celery or the broker."""

    request: GuardedRequest
    start: Start

    def __init__(
        self, worker: Worker, taker: Taker, message: Message, header: Header | None, receive: Callable[[Message], None]
    ) -> None:
        self._worker, self._app, self._consumer, self._taker = worker, worker.app, worker.consumer, taker
        self._message, self._header, self._receive = message, header, receive
        #: Whether the scheduler had started the call before this delivery was made.
        self.is_started = bool(self.start_token)
        fields = fields_of(message)
        self.task_name, self.task_id = str(fields.get("task")), str(fields.get("id"))
        #: False for a message of a serial queue, or one that skipped the broker.
        self.takes_prefetch = not isinstance(message, LocalMessage)
        self.is_bound = self._is_forgotten = False
        self._arrived_at, self._waited = time(), 0.0
        #: Count the message as reserved: until Celery has a request, it does not know that a pool slot is needed.
        self._stop_counting = worker.consumer.count_as_reserved()

    def __str__(self) -> str:
        return f"{self.task_name}[{self.task_id}]"

    @property
    def start_token(self) -> str | None:
        """The token that names this start of the call, if it has one. On a serial queue it comes only at the start."""
        return self._header.call.token if self._header and self._header.call else None

    def bind(self, request: object, on_pool_slot: Callable[[], None]) -> None:
        if not (self.is_bound or self._is_forgotten):
            self.is_bound, self.request = True, GuardedRequest(request, on_pool_slot)
            self.start = Start(str(self.request), self.request.acks_late)
            self._stop_counting()

    def show_header(self) -> None:
        """Give the task the header as this worker has completed it. A retry starts from that header."""
        if self._header:
            fields, text = self.request.raw.request_dict, self._header.for_task().encode()
            fields[HEADER] = text
            if isinstance(nested := fields.get("headers"), dict):  # Sentry adds this, and Celery gives it to a retry
                fields["headers"] = nested | {HEADER: text}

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
        if self.is_started:  # it has had its turn
            self._consumer.to_pool(self.request.raw)
        else:
            self._taker.give_to_pool(self.request.raw, self._message)

    def leave_pool(self) -> None:
        if self.is_bound and not self.is_started:
            self._taker.on_request_end(self.request.raw)

    def stop_counting(self) -> None:
        """With ``worker_disable_prefetch``, let the worker fetch another message while this one waits."""
        self._stop_counting()
        if self.is_bound and self._consumer.fetches_only_when_idle:
            self.request.count_as_reserved(False)

    def is_revoked(self) -> bool:
        """Whether the call is revoked or has expired. If so, Celery records that and acknowledges the message."""
        try:
            if revoked := bool(self.request.raw.revoked()):
                self._fail_later_steps()
            return revoked
        except Exception:  # Celery found it revoked or expired, and the result backend failed to record that
            self._record_later(self.request.raw.revoked)
            self.request.raw.acknowledge()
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

    def announce_start(self) -> float:
        """Send ``run_started``, and return the seconds that the call has waited."""
        waited = time() - ((self._header and self._header.sent_at) or self._arrived_at)
        until_eta = seconds_until(self._app, fields_of(self._message).get("eta"))
        self._waited = max(waited if until_eta is None else min(waited, -until_eta), 0.0)
        signals.run_started.send(sender=self.task_name, task_id=self.task_id, waited=self._waited)
        return self._waited

    def announce_end(self, seconds: float) -> None:
        if signals.run_ended.receivers:
            signals.run_ended.send(sender=self.task_name, task_id=self.task_id, waited=self._waited, seconds=seconds)

    @property
    def was_just_returned(self) -> bool:
        return was_just_returned(self._message)

    def publish_again(self) -> BlockingCall[None]:
        return self._worker.publisher.publish_again(self._message, self._consumer.queue_of(self._message))

    def after_failed_return(self, error: Exception) -> Callable[[], None]:
        """Return what makes a new delivery of this same message. A requeue would count towards its delivery limit."""
        logger.warning("Could not put %s back in its queue, so it stays in this worker: %s", self, describe(error))
        return partial(self._receive, self._message)

    def ack(self) -> None:
        settle(self._message.ack)

    def reject(self, *, requeue: bool) -> None:
        settle(partial(self._message.reject, requeue=requeue))

    def forget(self) -> None:
        self._stop_counting()
        self.leave_pool()
        if self.is_bound:
            self.request.forget()
            del self.request
        self.is_bound, self._is_forgotten = False, True
        del self._message

    def _record_later(self, record: Callable[[], object]) -> None:
        self._worker.conversations.call_until_it_works(Service.BACKEND, record)
