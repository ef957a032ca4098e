"""Every received message comes here. A plain one goes on to Celery, and a guarded one becomes a delivery."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, Protocol

from celery import signals
from celery.app.task import Context

from celery_lockable import runtime
from celery_lockable.background.loop import Loop
from celery_lockable.calls.second_call_options import AllOptions
from celery_lockable.compat import requests
from celery_lockable.compat.consumer import Consumer
from celery_lockable.compat.types import App, Message, Producer
from celery_lockable.limits import delivery_counts
from celery_lockable.limits.failure import failure
from celery_lockable.limits.protocol import Limit, Received
from celery_lockable.model.header import CALL_OPTIONS, HEADER, NUDGE, CallPart, Header
from celery_lockable.model.message import fields_of, is_redelivered, rejections_of, request_in
from celery_lockable.model.routes import certain_queue, route_of
from celery_lockable.model.second_calls import Circumstances, group_of
from celery_lockable.model.task_class import class_option, guards_itself, is_lockable
from celery_lockable.scheduled_calls import keeping
from celery_lockable.scheduled_calls.migration import translate_header
from celery_lockable.scheduled_calls.started import Started
from celery_lockable.store.lease import new_token
from celery_lockable.worker import admission
from celery_lockable.worker.admission import Arrival, CannotGuard, Fail, Guard, LeaveToCelery, Plan
from celery_lockable.worker.delivery import Delivery
from celery_lockable.worker.held_message import HeldMessage
from celery_lockable.worker.lifecycle import AT_WORK, Event, State
from celery_lockable.worker.limit_set import LimitSet

#: A kind of limit: a function that returns the limits of that kind that the message's header names.
Kind = Callable[[Received], Sequence[Limit]]
MakeDelivery = Callable[[HeldMessage, LimitSet, Callable[[Delivery], object]], Delivery]
Hold = Callable[[Message, Header | None, Callable[[Message], None]], HeldMessage]


class SchedulerSide(Protocol):
    """What the worker does for the scheduler: see ``taker``."""

    def receive(self, message: Message, call: CallPart) -> None: ...

    def adopt(self, broker: str) -> None: ...

    def on_nudge(self, broker: str) -> None: ...

    def queue_request(self, request: object, message: Message) -> bool: ...


class Dispatcher:
    """Routes each received message, and keeps the worker's deliveries."""

    def __init__(
        self,
        app: App,
        consumer: Consumer,
        loop: Loop,
        kinds: Sequence[Kind],
        *,
        hold: Hold,
        make_delivery: MakeDelivery,
        producer: Callable[[], Producer],
        on_guarded_message: Callable[[], None],
        on_plain_request: Callable[[], None],
        scheduler: Callable[[], SchedulerSide | None],
    ) -> None:
        self._app, self._consumer, self._loop, self._kinds = app, consumer, loop, kinds
        self._hold, self._make, self._producer, self._on_plain_request = hold, make_delivery, producer, on_plain_request
        self._settings, self._scheduler = runtime.settings_for(app), scheduler
        self._on_guarded_message = on_guarded_message
        #: The deliveries that have not ended, in the order of their arrival.
        self.deliveries: dict[Delivery, None] = {}
        #: When the loop last showed that it is alive.
        self.ticked_at = monotonic()
        consumer.intercept(self.receive, self._on_due)
        signals.task_received.connect(_bind_request)

    def receive(self, message: Message) -> None:
        if self._is_guarded(message):
            with self._loop.mutex:
                self._on_guarded_message()
                plan = self._plan(message)
                call = plan.header.call if isinstance(plan, Guard) else None
                if call and call.is_rejected:
                    message.reject()
                elif call and call.ticket and self._consumer.is_open and (scheduler := self._scheduler()):
                    scheduler.receive(message, call)
                else:
                    self._deliver(message, plan, [])
        elif NUDGE in message.headers and (scheduler := self._scheduler()):
            message.ack()
            self._loop.run(self._on_guarded_message)
            self._loop.run(partial(scheduler.on_nudge, str(message.headers[NUDGE])))
        else:
            self._consumer.to_celery(message)

    def receive_under(self, message: Message, limit: Limit) -> Callable[[], None]:
        """Take a serial queue's message, with its turn there as one more limit. Return what hands it back."""
        with self._loop.mutex:
            plan = self._plan(message, is_serial=True) if self._is_guarded(message) else LeaveToCelery()
            call = plan.header.call if isinstance(plan, Guard) else None
            if scheduler := self._scheduler():
                scheduler.adopt(call.broker if call else str(message.headers.get(NUDGE, "")))
            return partial(self._deliver(message, plan, [limit], is_serial=True).handle, Event.HAND_BACK)

    def receive_started(self, message: Message, started: Started, clock_ahead: float) -> None:
        """Take a call that the scheduler has started."""
        facts = {"start": started.call, "stored_header": started.header, "clock_ahead": clock_ahead}
        self._deliver(message, self._plan(message, started.header), [started], **facts)

    def receive_forgotten(self, message: Message) -> None:
        """Take a message whose call Redis has lost, to add that call again."""
        self._deliver(message, self._plan(message), [])

    def close(self, *, reconnecting: bool = False) -> None:
        """Stop taking messages, and hand back the deliveries whose unstarted requests Celery has dropped."""
        with self._loop.mutex:
            self._consumer.close(reconnecting=reconnecting)
            self.tell_all(Event.HAND_BACK)

    def has_running(self, *, final: bool = False) -> bool:
        """After :meth:`close`: whether a guarded task is still at work. With ``final``, the pool is gone."""
        with self._loop.mutex:
            for delivery in list(self.deliveries):
                delivery.notice_death(final=final)
            return any(delivery.state in AT_WORK for delivery in self.deliveries)

    def _is_guarded(self, message: Message) -> bool:
        fields = fields_of(message)
        name = fields.get("task")
        if not isinstance(name, str) or "id" not in fields:
            return False
        if HEADER in message.headers or not CALL_OPTIONS.isdisjoint(message.properties):
            return True
        task = self._app.tasks.get(name)
        return is_lockable(task) and guards_itself(task)

    def _deliver(self, message: Message, plan: Plan, limits: list[Limit], **facts: Any) -> Delivery:
        """Make a delivery of the message, and start it on its plan. ``facts`` are fields of ``Received``."""
        header = plan.header if isinstance(plan, Guard) else None
        is_in_the_scheduler = "start" in facts or (header and header.call and header.call.ticket)
        try:
            limits += self._limits_for(message, plan, facts)
            if not is_in_the_scheduler and (
                watched := keeping.for_message(self._app, message, header, self._consumer.queue_of(message))
            ):
                limits.append(watched)
            if limits and (count := delivery_counts.for_message(self._app, message)):
                limits.append(count)
        except Exception as error:  # this worker has no Redis, say
            plan, header = CannotGuard(f"{type(error).__name__}: {error}"), None
        delivery = self._make(self._hold(message, header, self.receive), LimitSet(limits), self.deliveries.pop)
        self.deliveries[delivery] = None
        vars(message)["lockable_delivery"] = delivery
        if not self._consumer.is_open:
            delivery.handle(Event.NOT_OURS)
        elif isinstance(plan, Fail):
            delivery.refuse(failure(self._app, message, plan.error))
        elif isinstance(plan, CannotGuard):
            delivery.quarantine(plan.reason)
        else:
            delivery.handle(Event.ARRIVED)
        return delivery

    def _plan(self, message: Message, header: Header | None = None, *, is_serial: bool = False) -> Plan:
        try:
            arrival = self._arrival(message, fields_of(message), header, is_serial=is_serial)
            return admission.plan(arrival, self._settings, partial(self._read_options, message, arrival.task))
        except Exception as error:
            return CannotGuard(f"{type(error).__name__}: {error}")

    def _limits_for(self, message: Message, plan: Plan, facts: dict[str, Any]) -> list[Limit]:
        if not (isinstance(plan, Guard) and plan.header.has_limits and self._consumer.is_open):
            return []
        store, queue = runtime.store_for(self._app), self._consumer.queue_of(message)
        if facts.get("is_serial") or "start" in facts:
            queue = queue or certain_queue(self._app, *route_of(message))
        names = (new_token(), plan.attempt, is_redelivered(message), plan.first_delivery, self._producer, queue)
        received = Received(self._app, store, plan.header, message, fields_of(message), *names, **facts)
        return [limit for kind in self._kinds for limit in kind(received)]

    def _arrival(
        self, message: Message, fields: Mapping[str, Any], header: Header | None, *, is_serial: bool
    ) -> Arrival:
        return Arrival(
            task=fields["task"],
            id=fields["id"],
            header=header or translate_header(message.headers.get(HEADER)),
            properties=message.properties,
            retries=fields.get("retries") or 0,
            replacements=fields.get("replaced_task_nesting") or 0,
            rejections=rejections_of(message),
            redelivered=is_redelivered(message),
            has_eta=bool(fields.get("eta")),
            has_run_limits=class_option(self._app.tasks.get(fields["task"]), "run_limits") is not None,
            circumstances=lambda: self._circumstances(message, is_serial=is_serial),
        )

    def _circumstances(self, message: Message, *, is_serial: bool) -> Circumstances:
        request = request_in(message) or Context()
        task = self._app.tasks[request.task]
        return Circumstances(
            is_in_a_workflow=any((request.callbacks, request.errbacks, request.chain, request.chord, request.group)),
            is_delayed=bool(request.eta),
            is_eager=False,
            ignores_result=bool(request.ignore_result or getattr(task, "ignore_result", False)),
            group=group_of(request.group, request.chain),
            parent=str(request.parent_id or ""),
            serial_queue=lambda: message.delivery_info.get("routing_key") if is_serial else None,
            backend=lambda: task.backend,
        )

    def _read_options(self, message: Message, name: str, given: Mapping[str, object]) -> AllOptions | None:
        task, request = self._app.tasks.get(name), request_in(message)
        return AllOptions(name, task, request.args, request.kwargs, given) if task and request else None

    def _on_due(self, request: Any) -> None:
        """Send a request towards the pool, once Celery has waited out its ETA and rate limit."""
        delivery = _delivery_of(request)
        if delivery is None:
            scheduler = self._scheduler()
            if not (scheduler and scheduler.queue_request(request, request.message)):
                self._consumer.to_pool(request)
            return self._on_plain_request()
        with self._loop.mutex:
            if delivery.state in (State.RELEASING, State.ENDED):
                return requests.forget(request)
            delivery.bind(request)
            delivery.handle(Event.DUE)

    def tick(self) -> None:
        self.ticked_at = monotonic()
        self.tell_all(Event.TICK)

    def stop_replaced(self, tokens: frozenset[str]) -> None:
        for delivery in list(self.deliveries):
            delivery.stop_if_among(tokens)

    def tell_all(self, event: Event) -> None:
        for delivery in list(self.deliveries):
            self._loop.run(partial(delivery.handle, event))


def _delivery_of(request: object) -> Delivery | None:
    return getattr(getattr(request, "message", None), "lockable_delivery", None)


def _bind_request(request: object, **_: object) -> None:
    """Attach a new request to its delivery, on ``task_received``."""
    if delivery := _delivery_of(request):
        delivery.bind(request)
