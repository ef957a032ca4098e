"""Serial queues on RabbitMQ: a connection and a thread of their own, and a channel for each owned queue.

Closing a channel puts its unacknowledged messages back where they were, which keeps the order for the next owner.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from kombu import Connection, Queue

from celery_lockable import threads
from celery_lockable.compat.brokers import has_unread_frames, read_frames
from celery_lockable.compat.types import App
from celery_lockable.serial.amqp_reader import AmqpReader
from celery_lockable.serial.transport import SerialTransport
from celery_lockable.store.lease import Lease
from celery_lockable.threads import Waker

logger = logging.getLogger(__name__)

_TICK = 0.1


class AmqpTransport(SerialTransport):
    """Opens the serial queues of RabbitMQ. Its one thread polls every reader, and reconnects after a failure."""

    def __init__(self, app: App, lease: float) -> None:
        self._app = app
        # The broker drops a silent connection after two or three heartbeats: about when the worker's lease ends.
        self._heartbeat = min(max(int(lease / 3), 1), 60)
        self._readers: dict[str, AmqpReader] = {}
        self._unconfirmed: dict[str, deque[object]] = {}
        self._waker, self._stopped = Waker(), False
        self._thread = threads.OnFirstNeed(threads.Role.SERIAL_READER, self._run)

    def open(self, queue: Queue, lease: Lease, notify: Callable[[], None]) -> AmqpReader:
        unconfirmed = self._unconfirmed.setdefault(queue.name, deque(maxlen=16))
        reader = self._readers[queue.name] = AmqpReader(self._app, queue, lease, notify, self._waker.wake, unconfirmed)
        self._waker.wake()
        self._thread.ensure()
        return reader

    def stop(self) -> None:
        self._stopped = True
        self._waker.wake()

    def _run(self) -> None:
        broker, failing = self._app.connection_for_read(heartbeat=self._heartbeat), False
        while not self._stopped:
            try:
                broker.connect()
                failing = False
                self._serve(broker)
                broker.close()
            except Exception as error:
                if not failing:
                    logger.warning("Serial queues lost their connection to the broker, and reconnect: %r", error)
                failing = True
                for reader in list(self._readers.values()):
                    reader.reset()
                    reader.fault = reader.fault or f"Its connection to the broker failed: {error!r}"
                with suppress(Exception):
                    broker.collect()
                broker.maybe_switch_next()
                self._waker.wait(0.2)

    def _serve(self, broker: Connection) -> None:
        connection, next_tick = broker.connection, 0.0
        connection.sock.settimeout(max(3 * self._heartbeat, 10))  # no heartbeat is checked while a reply is awaited
        while not self._stopped:
            if monotonic() >= next_tick:
                next_tick = monotonic() + _TICK
                broker.heartbeat_check()
            for reader in list(self._readers.values()):
                reader.poll(connection)
            if has_unread_frames(connection) or self._waker.wait(next_tick - monotonic(), connection.sock):
                read_frames(connection)
