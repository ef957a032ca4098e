"""Every received message comes here. A plain one goes on to Celery, and a guarded one becomes a delivery."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from celery import signals

from celery_lockable import runtime
from celery_lockable.compat import requests
from celery_lockable.compat.types import Message
from celery_lockable.limits import delivery_counts
from celery_lockable.limits.failure import failure
from celery_lockable.limits.protocol import Limit, Received
from celery_lockable.model.header import NUDGE
from celery_lockable.model.message import fields_of, is_redelivered
from celery_lockable.model.routes import certain_queue, route_of
from celery_lockable.scheduled_calls import keeping
from celery_lockable.scheduled_calls.migration import Migration
from celery_lockable.scheduled_calls.started import Started
from celery_lockable.store.lease import new_token
from celery_lockable.task_locks import joining, task_lock
from celery_lockable.worker.admission import CannotGuard, Fail, Guard, Plan, is_guarded, plan_for
from celery_lockable.worker.delivery import Delivery
from celery_lockable.worker.held_message import HeldMessage
from celery_lockable.worker.lifecycle import AT_WORK, Event, State
from celery_lockable.worker.limit_set import LimitSet
from celery_lockable.worker.taker import Taker
from celery_lockable.worker.worker import Worker


class Dispatcher:
    """Routes each received message, and keeps the worker's deliveries."""

    def __init__(self, worker: Worker, migration: Migration, on_guarded_message: Callable[[], None]) -> None:
        self._worker, self._app, self._consumer, self._loop = worker, worker.app, worker.consumer, worker.loop
        self._on_guarded_message, self._plan = on_guarded_message, partial(plan_for, worker.app, worker.settings)
        #: For each kind of limit, a function that returns the limits of that kind that a message's header names.
        self._kinds: list[Callable[[Received], Sequence[Limit]]] = [
            joining.for_message,
            partial(task_lock.for_message, is_reconnecting=lambda: worker.consumer.is_reconnecting),
            migration.for_message,  # the scheduler's limits, for a message of any stored format
        ]
        #: The deliveries that have not ended, in the order of their arrival.
        self.deliveries: dict[Delivery, None] = {}
        self.taker = Taker(
            worker,
            deliver=self._receive_started,
            add_again=lambda message: self._deliver(message, self._plan(message), []),
            stop_replaced=self._stop_replaced,
            may_start=migration.may_start,
        )
        worker.consumer.intercept(self.receive, self._on_due)
        signals.task_received.connect(_bind_request)

    def receive(self, message: Message) -> None:
        if is_guarded(self._app, message):
            with self._loop.mutex:
                self._on_guarded_message()
                plan = self._plan(message)
                call = plan.header.call if isinstance(plan, Guard) else None
                if call and call.is_rejected:
                    message.reject()
                elif call and call.ticket and self._consumer.is_open and self._worker.has_redis:
                    self.taker.receive(message, call)
                else:
                    self._deliver(message, plan, [])
        elif NUDGE in message.headers and self._worker.has_redis:
            message.ack()
            self._loop.run(self._on_guarded_message)
            self._loop.run(partial(self.taker.on_nudge, str(message.headers[NUDGE])))
        else:
            self._consumer.to_celery(message)

    def receive_under(self, message: Message, limit: Limit) -> Callable[[], None]:
        """Take a serial queue's message, with its turn there as one more limit. Return what hands it back."""
        with self._loop.mutex:
            plan = self._plan(message, is_serial=True) if is_guarded(self._app, message) else None
            call = plan.header.call if isinstance(plan, Guard) else None
            self.taker.adopt(call.broker if call else str(message.headers.get(NUDGE, "")))
            return partial(self._deliver(message, plan, [limit], is_serial=True).handle, Event.HAND_BACK)

    def close(self, *, reconnecting: bool) -> None:
        """Stop taking messages, and hand back the deliveries whose unstarted requests Celery has dropped."""
        if self._worker.serial:
            self._worker.serial.stop()
        with self._loop.mutex:
            self.taker.close()
            self._consumer.close(reconnecting=reconnecting)
            self.tell_all(Event.HAND_BACK)

    def has_running(self, *, final: bool = False) -> bool:
        """After :meth:`close`: whether a guarded task is still at work. With ``final``, the pool is gone."""
        with self._loop.mutex:
            for delivery in list(self.deliveries):
                delivery.notice_death(final=final)
            return any(delivery.state in AT_WORK for delivery in self.deliveries)

    def on_held_up(self) -> None:
        self.tell_all(Event.HELD_UP)
        self.taker.on_held_up()

    def tell_all(self, event: Event) -> None:
        for delivery in list(self.deliveries):
            self._loop.run(partial(delivery.handle, event))

    def _stop_replaced(self, tokens: frozenset[str]) -> None:
        for delivery in list(self.deliveries):
            delivery.stop_if_among(tokens)

    def _receive_started(self, message: Message, started: Started, clock_ahead: float) -> None:
        """Take a call that the scheduler has started."""
        plan = self._plan(message, started.header)
        self._deliver(
            message, plan, [started], start=started.call, stored_header=started.header, clock_ahead=clock_ahead
        )

    def _deliver(self, message: Message, plan: Plan, limits: list[Limit], **facts: Any) -> Delivery:
        """Make a delivery of the message, and start it on its plan. ``facts`` are fields of ``Received``."""
        app, header = self._app, plan.header if isinstance(plan, Guard) else None
        is_in_the_scheduler = "start" in facts or (header and header.call and header.call.ticket)
        try:
            limits += self._limits_for(message, plan, facts)
            if not is_in_the_scheduler and (
                watched := keeping.for_message(app, message, header, self._consumer.queue_of(message))
            ):
                limits.append(watched)
            earlier_starts = facts["start"].redeliveries if "start" in facts else 0
            if limits and (count := delivery_counts.for_message(app, message, earlier_starts)):
                limits.append(count)
        except Exception as error:  # this worker has no Redis, say
            plan, header = CannotGuard(f"{type(error).__name__}: {error}"), None
        held = HeldMessage(self._worker, self.taker, message, header, self.receive)
        delivery = vars(message)["lockable_delivery"] = Delivery(
            self._worker, held, LimitSet(limits), on_end=self.deliveries.pop
        )
        self.deliveries[delivery] = None
        if not self._consumer.is_open:
            delivery.handle(Event.NOT_OURS)
        elif isinstance(plan, Fail):
            delivery.refuse(failure(app, message, plan.error))
        elif isinstance(plan, CannotGuard):
            delivery.quarantine(plan.reason)
        else:
            delivery.handle(Event.ARRIVED)
        return delivery

    def _limits_for(self, message: Message, plan: Plan, facts: dict[str, Any]) -> list[Limit]:
        if not (isinstance(plan, Guard) and plan.header.has_limits and self._consumer.is_open):
            return []
        queue = self._consumer.queue_of(message)
        if facts.get("is_serial") or "start" in facts:
            queue = queue or certain_queue(self._app, *route_of(message))
        received = Received(
            self._app,
            runtime.store_for(self._app),
            plan.header,
            message,
            fields_of(message),
            delivery_id=new_token(),
            attempt=plan.attempt,
            redelivered=is_redelivered(message),
            first_delivery=plan.first_delivery,
            producer=self._worker.publisher.producer,
            queue=queue,
            **facts,
        )
        return [limit for kind in self._kinds for limit in kind(received)]

    def _on_due(self, request: Any) -> None:
        """Send a request towards the pool, once Celery has waited out its ETA and rate limit."""
        delivery = _delivery_of(request)
        if delivery is None:
            self.taker.give_to_pool(request, request.message)
            return self._worker.slots.lend_if_needed()
        with self._loop.mutex:
            if delivery.state in (State.RELEASING, State.ENDED):
                return requests.forget(request)
            delivery.bind(request)
            delivery.handle(Event.DUE)


def _delivery_of(request: object) -> Delivery | None:
    return getattr(getattr(request, "message", None), "lockable_delivery", None)


def _bind_request(request: object, **_: object) -> None:
    """Attach a new request to its delivery, on ``task_received``."""
    if delivery := _delivery_of(request):
        delivery.bind(request)
