"""Celery's consumer: standing between it and the broker, and between it and the pool."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import bootsteps
from celery.concurrency.thread import TaskPool as ThreadPool
from kombu.utils import functional

from celery_lockable.compat.types import Message

NEEDS = [("kombu.utils.functional", "sleep")]
CONSUMER_NEEDS = (
    *("create_task_handler", "on_task_request", "ensure_connected", "call_soon", "blueprint.state", "hub"),
    *("_restore_prefetch_count_after_connection_restart", "conninfo.transport.driver_type"),
)
STARTED_CONSUMER_NEEDS = ("max_prefetch_count", "qos.increment_eventually", "qos.decrement_eventually")

#: How far waiting deliveries may raise the worker's prefetch.
_MOST_EXTRA_PREFETCH = 1000


class Consumer:
    """Celery closes its consumer and opens it again around each broker reconnect."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._handler: Callable[[Message], object] | None = None
        self._to_pool: Callable[[object], object] = consumer.on_task_request
        self.hostname: str = consumer.hostname
        #: "amqp", "redis", "sqs" and so on.
        self.broker_type: str = consumer.conninfo.transport.driver_type
        #: Celery then counts its reserved requests, and not its prefetch, to decide whether to fetch.
        self.fetches_only_when_idle = bool(consumer.app.conf.get("worker_disable_prefetch"))
        self.is_reconnecting = False

    def intercept(self, on_message: Callable[[Message], None], on_due: Callable[[object], None]) -> None:
        """Send each message to ``on_message``, and each request that is due and within its rate limit to ``on_due``."""
        create_handler = self._consumer.create_task_handler

        def open_consumer(*args: object, **kwargs: object) -> Callable[[Message], None]:
            self._handler, self.is_reconnecting = create_handler(*args, **kwargs), False
            return on_message

        self._consumer.create_task_handler, self._consumer.on_task_request = open_consumer, on_due

    def to_celery(self, message: Message) -> None:
        """Celery makes a request of the message, and keeps it until it is due. A closed consumer ignores it."""
        if self._handler:
            self._handler(message)

    def to_pool(self, request: object) -> None:
        self._to_pool(request)

    @property
    def is_open(self) -> bool:
        return self._handler is not None

    @property
    def is_leaving(self) -> bool:
        """In a bootstep's ``stop``: whether the worker is shutting down, and not just reconnecting."""
        return bool(self._consumer.blueprint.state == bootsteps.CLOSE)

    def close(self, *, reconnecting: bool) -> None:
        self._handler, self.is_reconnecting = None, reconnecting

    def stop_fetching(self) -> None:
        if self._consumer.task_consumer:
            with suppress(*self._consumer.connection_errors, *self._consumer.channel_errors):
                self._consumer.task_consumer.cancel()

    def raise_prefetch(self) -> Callable[[], None] | None:
        """Let the worker fetch one more message. Return what undoes that, or None if it has fetched too many."""
        qos = self._consumer.qos
        if qos.value >= self._consumer.max_prefetch_count + _MOST_EXTRA_PREFETCH:
            return None
        qos.increment_eventually()
        lower: Callable[[], None] = qos.decrement_eventually
        return lower

    def sends_task_events(self) -> bool:
        dispatcher = self._consumer.event_dispatcher
        if dispatcher is None:  # not yet connected, as when the pool's children were forked
            return bool(self._consumer.controller.task_events)
        return bool(dispatcher.enabled and (not dispatcher.groups or "task" in dispatcher.groups))

    def around_connecting(self, wrapper: Callable[[Callable[[], object]], object]) -> None:
        """Have ``wrapper`` make each call that blocks until the broker is reached."""
        connect = self._consumer.ensure_connected
        self._consumer.ensure_connected = lambda connection: wrapper(partial(connect, connection))

    def mend_reconnects(self) -> None:
        """Two things that Celery does around a reconnect would leave a guarded task holding its leases."""
        consumer = self._consumer
        if consumer.pool.is_green:
            # gevent's patching imports this module before it replaces sleep. Each pause between tries to reach the
            # broker would stop every greenlet, including those of tasks that are about to end.
            functional.sleep = time.sleep
        if consumer.pool.is_green or isinstance(consumer.pool, ThreadPool):
            # Celery calls this in a task's thread or greenlet, which then reads the loop's socket and may hang.
            restore = consumer._restore_prefetch_count_after_connection_restart
            consumer._restore_prefetch_count_after_connection_restart = partial(consumer.call_soon, restore)
