"""Acts on what the scheduler hands to this worker in a step: the calls that it has started, and its chores."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Awaitable, Callable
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
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import millis
from celery_lockable.worker.publisher import settle
from celery_lockable.worker.turns import TicketedMessage, Turns
from celery_lockable.worker.worker import Worker

logger = logging.getLogger(__name__)

#: The most chores of each kind under way. If this worker's broker or result backend is silent, others get the rest.
_MOST_AT_ONCE = 20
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
                self._start(call, messages.get(call.id), chores.clock_ahead_of(answer.now, asked_at), asked_at)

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


def _name_of(chore: Handed) -> tuple[object, ...]:
    """Identify a chore. The call's id is not enough, as a call may get a new chore before its last one is answered."""
    return chore.kind, chore.id, chore.token, chore.copies, chore.why


class SchedulerChores:
    """Publishes calls and records their endings for the scheduler. Use it from the loop.

    ``ask_for_more`` is called when Redis has chores left, and there is room for them.
    """

    def __init__(self, worker: Worker, ask_for_more: Callable[[], None]) -> None:
        self._worker, self._ask_for_more, self._has_more = worker, ask_for_more, False
        self._counts: Counter[str] = Counter()
        self._under_way: set[tuple[object, ...]] = set()

    @property
    def room(self) -> tuple[int, int]:
        """How many more endings this worker can record, and how many more messages it can publish."""
        return _MOST_AT_ONCE - self._counts["record"], _MOST_AT_ONCE - self._counts["publish"]

    def take(self, answer: Answer, asked_at: float) -> None:
        worker = self._worker
        self._has_more |= answer.has_chores
        for chore in answer.handed:
            if chore.kind == "start" or _name_of(chore) in self._under_way:  # a slow chore's lease has lapsed
                continue
            self._under_way.add(_name_of(chore))
            self._counts[chore.kind] += 1
            if chore.kind == "record":
                work = chores.record(worker.app, worker.store, chore, chores.clock_ahead_of(answer.now, asked_at))
            else:
                work = chores.publish(worker.app, worker.store, chore, worker.publisher.producer)
            worker.conversations.run(work, partial(self._on_done, chore), retry_in_outage=True)

    def run(self, work: Awaitable[None]) -> None:
        self._worker.conversations.run(work, partial(self._log, "add a call again"), retry_in_outage=True)

    def _on_done(self, chore: Handed, error: Exception | None) -> None:
        self._under_way.discard(_name_of(chore))
        self._counts[chore.kind] -= 1
        self._log(f"{chore.kind} {chore.task}[{chore.task_id}]; a worker will try again", error)
        if self._has_more and not error and self._counts[chore.kind] <= _MOST_AT_ONCE // 2:
            self._has_more = False
            self._ask_for_more()

    def _log(self, what: str, error: Exception | None) -> None:
        if error:
            logger.warning("Could not %s. %s: %s", what, type(error).__name__, describe(error))
