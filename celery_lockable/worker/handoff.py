"""A lane's next call skips the broker when it would only come straight back to this worker, which is idle."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from celery.worker import state

from celery_lockable.compat import shutdown
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.model.parked import Parked
from celery_lockable.store.lanes import Slot

if TYPE_CHECKING:
    from celery_lockable.worker.dispatcher import Gate

#: Every so often the call does go through the broker, in case this worker has stopped consuming its queue.
_LONGEST_STREAK = 8


class Shortcut:
    """For the call after ``message``. It is still admitted by its ticket, so the lane covers any failure here."""

    def __init__(self, gate: Gate, message: Any) -> None:
        self._gate, self._streak = gate, getattr(message, "lockable_streak", 0) + 1
        self._route = (message.delivery_info.get("exchange") or "", message.delivery_info.get("routing_key"))
        self._first_delivery = {"redelivered": False} if gate.consumer.conninfo.transport.driver_type == "amqp" else {}

    def __call__(self, slot: Slot) -> bool:
        """Return whether this worker takes the call."""
        gate = self._gate
        idle = len(state.reserved_requests) < gate.consumer.pool.limit
        if not idle or self._streak > _LONGEST_STREAK or gate.to_celery is None or shutdown.has_begun():
            return False
        parked = Parked.decode(slot.message)
        if (parked.exchange, parked.routing_key) != self._route or parked.headers.get("eta"):
            return False
        task = gate.app.tasks.get(parked.header().task)
        if task is None or (task.acks_late and gate.consumer.conninfo.transport.driver_type != "redis"):
            return False  # the message may be rejected, and only the broker can then dead-letter it
        message = LocalMessage(
            lambda message, outcome: None,  # the lane hears how it ended
            body=parked.body,
            content_type=parked.content_type,
            content_encoding=parked.content_encoding,
            headers=parked.headers_with(slot.token),
            properties=parked.properties,
            delivery_info={"exchange": parked.exchange, "routing_key": parked.routing_key, **self._first_delivery},
            accept=gate.accept,
        )
        message.lockable_streak = self._streak
        gate.loop.post(partial(gate.receive, message))
        return True
