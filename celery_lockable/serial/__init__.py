"""Serial queues: each is read by one worker, its owner, which runs one message at a time.

``ownership`` wins a queue, a transport's reader fetches its messages, and ``owned_queue`` delivers them in turn.
"""

from __future__ import annotations

import glob
import logging
from collections.abc import Callable
from functools import partial

from kombu import Queue

from celery_lockable import runtime
from celery_lockable.background.loop import Loop
from celery_lockable.compat import shutdown
from celery_lockable.compat.consumer import Consumer, divert, may_add_queue
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.pool import Pool
from celery_lockable.compat.types import App, Message
from celery_lockable.errors import ConfigurationError
from celery_lockable.limits.protocol import Limit
from celery_lockable.serial.amqp_transport import AmqpTransport
from celery_lockable.serial.memory_transport import MemoryTransport
from celery_lockable.serial.owned_queue import OwnedSerialQueue
from celery_lockable.serial.owners import Membership
from celery_lockable.serial.ownership import Ownership
from celery_lockable.serial.redis_transport import RedisTransport
from celery_lockable.serial.transport import SerialTransport
from celery_lockable.serial.turn import SerialTurn
from celery_lockable.store import Store

logger = logging.getLogger(__name__)


class SerialQueues:
    """One worker's serial queues. Celery's consumer still declares and reports them, but never reads one."""

    def __init__(
        self,
        app: App,
        consumer: Consumer,
        pool: Pool,
        loop: Loop,
        receive_under: Callable[[Message, Limit], Callable[[], None]],
        is_hung: Callable[[], bool],
    ) -> None:
        self._app, self._consumer, self._loop, self._receive_under = app, consumer, loop, receive_under
        store = runtime.store_for(app)
        self._settings, self._transport = store.settings, _transport_for(app, store)
        self._ownership = Ownership(
            store,
            consumer.hostname,
            open_queue=self._open_queue,
            # Under the solo pool, the loop hears of a shutdown only after its task.
            can_serve=lambda: not (shutdown.has_begun() or is_hung()),
            is_pool_full=pool.is_full,
            on_finish=self._transport.stop,
        )

    def select(self, worker: object) -> None:
        """Add the queues that the setting names to those consumed, unless ``-Q`` or ``-X`` rules them out."""
        known = self._app.amqp.queues
        named = [name for name in self._settings.serial_queues if not glob.has_magic(name)]
        for name in [name for name in named if may_add_queue(self._app, worker, name)]:
            if name not in known and not known.create_missing:
                raise ConfigurationError(f"lockable_serial_queues names {name!r}, which is not in task_queues")
            known.select_add(known[name])
        for queue in known.consume_from.values():
            if self._settings.is_serial(queue.name):
                self._transport.check(queue)

    def start(self, task_consumer: object) -> None:
        divert(task_consumer, self._on_consume, self._on_cancel)
        self._ownership.start()

    @property
    def names(self) -> list[str]:
        return list(self._ownership.wanted)

    def stop(self) -> None:
        self._ownership.want({})

    def shutdown(self) -> None:
        self._ownership.finish()

    def _on_consume(self, queue: Queue) -> bool:
        """Return True for a serial queue, so that Celery's consumer skips it, and ask to own that queue."""
        if not self._settings.is_serial(queue.name):
            return False
        try:
            self._transport.check(queue)
            self._ownership.want(self._ownership.wanted | {queue.name: queue})
        except ConfigurationError as error:
            logger.error("Not consuming: %s", error)
        return True

    def _on_cancel(self, gone: str) -> None:
        self._ownership.want({name: queue for name, queue in self._ownership.wanted.items() if name != gone})

    def _open_queue(self, queue: Queue, membership: Membership, on_quiet: Callable[[], None]) -> OwnedSerialQueue:
        return OwnedSerialQueue(
            queue.name,
            membership.lease,
            self._loop,
            open_reader=partial(self._transport.open, queue, membership.lease),
            can_deliver=lambda: self._consumer.is_open,
            deliver=self._deliver,
            redis_clock=membership.clock,
            on_quiet=on_quiet,
        )

    def _deliver(self, message: LocalMessage, owned: OwnedSerialQueue) -> Callable[[], None]:
        return self._receive_under(message, SerialTurn(owned, self._settings.serial_lock_timeout))


def _transport_for(app: App, store: Store) -> SerialTransport:
    broker = app.connection_for_read()
    modules = {cls.__module__ for cls in type(broker.transport).__mro__}
    if "kombu.transport.pyamqp" in modules:
        return AmqpTransport(app, store.settings.lease)
    if "kombu.transport.redis" in modules and "kombu.transport.rediscluster" not in modules:
        if len(broker.alt) > 1 and broker.transport_cls != "sentinel":
            raise ConfigurationError("lockable_serial_queues needs one Redis broker, or Sentinel, not a failover list")
        return RedisTransport(app, store)
    if "kombu.transport.memory" in modules:
        return MemoryTransport(app)
    raise ConfigurationError(
        f"lockable_serial_queues needs Redis or RabbitMQ as the broker, not {broker.transport_cls!r}; "
        "a concurrency_key keeps order on any broker"
    )
