"""A lane's next call skips the broker when it would only come straight back to this worker, which is idle."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kombu.serialization import prepare_accept_content

from celery_lockable.compat import shutdown
from celery_lockable.compat.consumer import Consumer
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.pool import Pool
from celery_lockable.compat.types import App, Message
from celery_lockable.limits.lane import HandedOff
from celery_lockable.model.header import MalformedHeader, NewerHeader
from celery_lockable.model.parked import Parked
from celery_lockable.model.routes import queues_of, route_of
from celery_lockable.store.lanes import Slot
from celery_lockable.worker.loop import Loop

#: Every so often the call does go through the broker, so that other workers get a share of the lane.
_LONGEST_STREAK = 32


class LocalHandoff:
    """The call is still admitted by its ticket, so the lane covers any failure here."""

    def __init__(
        self, app: App, consumer: Consumer, pool: Pool, loop: Loop, receive: Callable[[Message], None]
    ) -> None:
        self._app, self._consumer, self._pool, self._loop, self._receive = app, consumer, pool, loop, receive
        self._accept = prepare_accept_content(app.conf.accept_content)

    def offer(self, previous: Message, slot: Slot) -> bool:
        """Return whether this worker takes the call that follows ``previous``."""
        streak = previous.streak + 1 if isinstance(previous, HandedOff) else 1
        if streak == 1 and isinstance(previous, LocalMessage):  # it came from a serial queue, which has its own order
            return False
        if streak > _LONGEST_STREAK or not (self._consumer.is_open and self._pool.is_idle()) or shutdown.has_begun():
            return False
        try:
            parked, broker = Parked.decode(slot.message), self._consumer.broker_type
            header = parked.header(slot.token)
        except (MalformedHeader, NewerHeader):  # the ordinary way of sending it deals with these
            return False
        if (parked.exchange, parked.routing_key) != route_of(previous) or parked.headers.get("eta"):
            return False
        if not any(map(self._consumer.consumes, queues_of(self._app, parked.exchange, parked.routing_key))):
            return False  # it has been told to stop
        task = self._app.tasks.get(header.task)
        if task is None or (task.acks_late and broker != "redis"):
            return False  # the message may be rejected, and only the broker can then dead-letter it
        delivery_info: dict[str, object] = {"exchange": parked.exchange, "routing_key": parked.routing_key}
        if broker == "amqp":
            delivery_info["redelivered"] = False
        message = HandedOff(
            lambda message, outcome: None,  # the lane hears how it ended
            body=parked.body,
            content_type=parked.content_type,
            content_encoding=parked.content_encoding,
            headers=parked.headers,
            properties=parked.properties,
            delivery_info=delivery_info,
            accept=self._accept,
        )
        message.streak, message.header = streak, header
        self._loop.post(partial(self._receive, message))
        return True
