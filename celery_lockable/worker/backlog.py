"""Whether a lane's message that has not arrived is lost, or only waits behind others in the broker."""

from __future__ import annotations

from celery_lockable.compat.types import App, Message
from celery_lockable.model.parked import Parked
from celery_lockable.model.routes import queues_of, route_of
from celery_lockable.store.lanes import issued_at


class Backlogs:
    """The loop notes arrivals, and recovery's thread asks."""

    def __init__(self, app: App, lease: float) -> None:
        self._app, self._lease = app, lease
        #: By route and priority: when the newest ticket that has arrived here was issued.
        self._newest: dict[tuple[str, str, int], float] = {}
        self._lengths: dict[str, int] = {}

    def note_arrival(self, message: Message, ticket: str) -> None:
        route = (*route_of(message), message.properties.get("priority") or 0)
        self._newest[route] = max(self._newest.get(route, 0), issued_at(ticket))

    def forget_lengths(self) -> None:
        self._lengths.clear()

    def seems_lost(self, message: Parked, ticket: str) -> bool:
        """True if a message that was sent well after it has arrived, or if its queue is empty."""
        route = (message.exchange, message.routing_key, message.properties.get("priority") or 0)
        if self._newest.get(route, 0) > issued_at(ticket) + self._lease / 2:
            return True
        return not any(map(self._length, queues_of(self._app, message.exchange, message.routing_key)))

    def _length(self, queue: str) -> int:
        if queue not in self._lengths:
            with self._app.connection_or_acquire() as broker:
                # Only AMQP keeps an empty queue. The other transports declare nothing here that a publish would not.
                passive = broker.transport.driver_type == "amqp"
                try:
                    self._lengths[queue] = broker.default_channel.queue_declare(queue, passive=passive).message_count
                except broker.channel_errors:
                    self._lengths[queue] = 0
        return self._lengths[queue]
