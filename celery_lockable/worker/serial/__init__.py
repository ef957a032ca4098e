"""Serial queues. ``ownership`` wins a queue, a feed fetches its messages, and its ``desk`` lets one run at a time."""

from __future__ import annotations

import glob
import logging
from typing import Any

from celery.utils.text import str_to_list

from celery_lockable.errors import ConfigurationError
from celery_lockable.worker.dispatcher import Gate
from celery_lockable.worker.serial.amqp_transport import AmqpTransport
from celery_lockable.worker.serial.ownership import Ownership
from celery_lockable.worker.serial.redis_transport import RedisTransport
from celery_lockable.worker.serial.transport import SerialTransport

logger = logging.getLogger(__name__)


class SerialQueues:
    """The ordinary consumer keeps serial queues on its list, so it declares and reports them, but never reads one."""

    def __init__(self, gate: Gate) -> None:
        self._settings = gate.settings
        self._feed = _feed_for(gate)
        self._ownership = Ownership(gate, self._feed)
        self._select_named(gate.app, gate.consumer.controller)
        for queue in gate.app.amqp.queues.consume_from.values():
            if self._settings.is_serial(queue.name):
                self._feed.check(queue)

    def start(self, consumer: Any) -> None:
        consume, cancel, ownership = consumer._basic_consume, consumer.cancel_by_queue, self._ownership

        def basic_consume(queue: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._settings.is_serial(queue.name):
                return consume(queue, *args, **kwargs)
            try:
                self._feed.check(queue)
                ownership.want(ownership.wanted | {queue.name: queue})
            except ConfigurationError as error:
                logger.error("Not consuming: %s", error)
            return None

        def cancel_by_queue(queue: Any) -> None:
            cancel(queue)
            gone = getattr(queue, "name", queue)
            ownership.want({name: kept for name, kept in ownership.wanted.items() if name != gone})

        consumer._basic_consume, consumer.cancel_by_queue = basic_consume, cancel_by_queue
        ownership.start()

    def stop(self) -> None:
        self._ownership.want({})

    def shutdown(self) -> None:
        self._ownership.finish()

    def _select_named(self, app: Any, worker: Any) -> None:
        """Without ``-Q``, naming a queue in the setting is enough for a worker to serve it."""
        included, excluded = getattr(worker, "_lockable_queue_options", (None, None))
        queues = app.amqp.queues
        if included or (queues._consume_from is not None and not excluded):
            return
        for name in self._settings.serial_queues:
            if not glob.has_magic(name) and name not in (str_to_list(excluded) or ()):
                if name not in queues and not queues.create_missing:
                    raise ConfigurationError(f"lockable_serial_queues names {name!r}, which is not in task_queues")
                queues.select_add(queues[name])


def _feed_for(gate: Gate) -> SerialTransport:
    broker = gate.consumer.conninfo
    modules = {cls.__module__ for cls in type(broker.transport).__mro__}
    if "kombu.transport.pyamqp" in modules:
        return AmqpTransport(gate.app, gate.settings.lease)
    if "kombu.transport.redis" in modules and "kombu.transport.rediscluster" not in modules:
        if len(broker.alt) > 1 and broker.transport_cls != "sentinel":
            raise ConfigurationError("lockable_serial_queues needs one Redis broker, or Sentinel, not a failover list")
        return RedisTransport(gate.app, gate.store)
    raise ConfigurationError(
        f"lockable_serial_queues needs Redis or RabbitMQ as the broker, not {broker.transport_cls!r}; "
        "a concurrency_key keeps order on any broker"
    )
