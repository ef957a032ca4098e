"""Turns the scheduler's answer into deliveries: for calls taken from Redis, and for those whose message we hold."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic

from kombu.serialization import prepare_accept_content

from celery_lockable.compat import shutdown
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.types import Message
from celery_lockable.model.header import HEADER, CallPart, Header, MalformedHeader, NewerHeader
from celery_lockable.model.message import fields_of
from celery_lockable.model.routes import show_as_redelivered
from celery_lockable.model.stored_message import split_batch
from celery_lockable.scheduled_calls import chores
from celery_lockable.scheduled_calls.started import Reporter, Started, TakenMessage, after_report
from celery_lockable.scheduler import Answer, Handed, Report
from celery_lockable.scheduler.batches import whole_message
from celery_lockable.store.lease import millis
from celery_lockable.worker.publisher import settle
from celery_lockable.worker.turns import TicketedMessage, Turns
from celery_lockable.worker.worker import Worker

#: A call that Celery's ``rate_limit`` turns away comes back after at most this many seconds.
_LONGEST_RATE_LIMIT_WAIT = 10


class Starter:
    """Makes a delivery of each call that a step has started, or gives the call back. Use it from the loop.

    ``deliver`` takes a started call, and ``add_again`` a message whose call Redis has lost.
    """

    def __init__(
        self,
        worker: Worker,
        turns: Turns,
        report: Reporter,
        deliver: Callable[[Message, Started, float], None],
        add_again: Callable[[Message], object],
    ) -> None:
        self._worker, self._app, self._consumer, self._turns = worker, worker.app, worker.consumer, turns
        self._report, self._deliver, self._add_again = report, deliver, add_again
        self._accept = prepare_accept_content(worker.app.conf.accept_content)
        #: By task: when the last call that its ``rate_limit`` turned away will be back.
        self._turned_away_until: dict[str, float] = {}

    def start_all(self, answer: Answer, named: list[TicketedMessage], asked_at: float) -> None:
        messages: dict[str, Message] = {}
        for ticketed, outcome in zip(named, answer.messages, strict=True):
            was_held = ticketed.is_held
            ticketed.forget()
            if isinstance(outcome, int):
                messages[ticketed.call.id] = ticketed.message
                if not was_held:  # its message has gone back to the broker
                    answer.handed[outcome - 1].why = "late"
            elif was_held and outcome == "forgotten" and not ticketed.call.is_copy:
                self._add_again(ticketed.message)
            elif was_held:
                settle(ticketed.message.ack)
        for call in answer.handed:
            if call.kind == "start":
                self._start(call, messages.get(call.id), chores.clock_ahead_of(answer.now), asked_at)

    def _start(self, call: Handed, received: Message | None, clock_ahead: float, asked_at: float) -> None:
        worker, turns = self._worker, self._turns
        if received and len(split_batch(call.message)) > 1:  # a published batch has only its first items
            if call.why != "late":
                settle(received.ack)
            received = None
        try:
            message = received or self._message_of(call)
        except MalformedHeader as error:
            return self._drop(call, error)
        header = _header_of(message, call)
        is_open = self._consumer.is_open and not shutdown.has_begun() and call.why != "late"
        is_in_time = monotonic() < asked_at + worker.settings.lease
        wait = self._wait_for_rate_limit(call.task)
        if wait or not (is_open and is_in_time and turns.count_free() > 0):
            back = Report(str(call.token), call.ticket, "back", millis(wait) if wait else None, why="rate_limit")
            self._report(back, partial(after_report, self._app, self._worker.store, call, message, header, "back"))
            if received and is_open:  # the call now waits in Redis
                settle(received.ack)
            return
        if call.redeliveries:
            show_as_redelivered(self._app, message, call.queue.partition("/")[2], call.redeliveries)
        started = Started(
            self._app,
            self._worker.store,
            call,
            message,
            header,
            asked_at=asked_at,
            round_trip=worker.conversations.round_trip,
            report=self._report,
            producer=worker.publisher.producer,
            on_end=turns.calls.discard,
        )
        turns.calls.add(started)
        self._deliver(message, started, clock_ahead)

    def _drop(self, call: Handed, error: Exception) -> None:
        """Fail a call whose stored message is unusable, and report it as done.

        An empty message records no failure: its call has gone elsewhere, and the reply came too late.
        """
        then = partial(after_report, self._app, self._worker.store, call, None, None, "done")
        end = partial(self._report, Report(str(call.token), call.ticket, "done"), then)
        if not call.message:
            return end()
        self._worker.conversations.run(
            chores.fail_unusable(self._app, self._worker.store, call, error), lambda _: end(), retry_in_outage=True
        )

    def _message_of(self, call: Handed) -> TakenMessage:
        stored = whole_message(self._app, call.message)
        delivery_info: dict[str, object] = {"exchange": stored.exchange, "routing_key": stored.routing_key}
        if self._consumer.broker_type == "amqp":
            delivery_info["redelivered"] = False
        return TakenMessage(
            _note_outcome,
            body=stored.body,
            content_type=stored.content_type,
            content_encoding=stored.content_encoding,
            headers=stored.headers,
            properties=stored.properties,
            delivery_info=delivery_info,
            accept=self._accept,
        )

    def _wait_for_rate_limit(self, task: str) -> float:
        """The seconds for which Celery's own ``rate_limit`` would hold a call. Each further one waits a turn more."""
        wait, interval = self._consumer.wait_for_rate_limit(task)
        if not wait:
            return 0
        now = monotonic()
        until = min(max(now + wait, self._turned_away_until.get(task, 0) + interval), now + _LONGEST_RATE_LIMIT_WAIT)
        self._turned_away_until[task] = until
        return until - now


def _note_outcome(message: LocalMessage, outcome: str) -> None:
    """Note whether Celery rejected a taken message. The scheduler hears of any other ending from the delivery."""
    assert isinstance(message, TakenMessage)
    message.is_rejected = outcome == "REJECTED"


def _header_of(message: Message, call: Handed) -> Header | None:
    """Return the message's header with this start's token, by which a retry finds the attempt that it follows."""
    fields = fields_of(message)
    with suppress(MalformedHeader, NewerHeader):
        if header := Header.decode(message.headers.get(HEADER), str(fields.get("task")), fields.get("id")):
            return replace(header, call=CallPart(call.id, call.ticket, call.broker, token=call.token))
    return None
