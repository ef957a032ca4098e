"""The worker's own connections for publishing, and its way of settling a message."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from functools import cached_property, partial
from time import time

from celery_lockable.compat.types import App, Message, Producer
from celery_lockable.model.message import RETURNED
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.store.commands import BlockingCall, Service
from celery_lockable.store.failures import describe

logger = logging.getLogger(__name__)


def settle(ack_or_reject: Callable[[], None]) -> None:
    """Acknowledge or reject a message. A broken connection is only logged, as Celery will find it too."""
    try:
        ack_or_reject()
    except Exception as error:
        logger.warning("Could not settle a message with the broker, which will deliver it again: %s", describe(error))


class Publisher:
    """Gives each thread a producer. It avoids Celery's connection pool, whose lock a fork could copy while held."""

    def __init__(self, app: App) -> None:
        self._app, self._local = app, threading.local()

    def producer(self) -> Producer:
        """The calling thread's own producer."""
        if not hasattr(self._local, "producer"):
            self._local.producer = self._connect()
        producer: Producer = self._local.producer
        return producer

    @cached_property
    def _confirming_producer(self) -> Producer:
        return self._connect(confirm_publish=True)

    def publish_again(self, message: Message, queue: str | None) -> BlockingCall[None]:
        """Put a copy at the back of its queue. RabbitMQ confirms it, as the original is acknowledged next."""
        message.headers[RETURNED] = time()
        copy = StoredMessage.copy_of(message)
        if queue:  # its exchange might lead to other queues too
            copy.exchange, copy.routing_key = "", queue
        return BlockingCall(Service.BROKER, lambda: copy.publish(self._confirming_producer))

    def _connect(self, **options: object) -> Producer:
        connection = self._app.connection_for_write(transport_options=options)
        producer: Producer = self._app.amqp.Producer(connection, auto_declare=False)
        if connection.transport.driver_type == "redis":
            # kombu takes an exchange that this connection has not declared for a direct one, and drops the message.
            routes = [it for queue in self._app.amqp.queues.values() for it in queue.bindings or [queue]]
            others = {it.exchange for it in routes if it.exchange and it.exchange.type in ("topic", "fanout")}
            producer.publish = partial(producer.publish, declare=list(others))  # type: ignore[method-assign]
        return producer
