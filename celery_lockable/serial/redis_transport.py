"""Serial queues on a Redis broker. One script takes one message, so nothing is prefetched and no crash reorders."""

from __future__ import annotations

import json
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, time

from kombu import Queue

from celery_lockable import runtime
from celery_lockable.compat import shutdown
from celery_lockable.compat.brokers import RedisLayout, unacked_message
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.model.message import due_at
from celery_lockable.serial.redis_watcher import QueueWatcher, Watch
from celery_lockable.serial.transport import QueueReader, SerialTransport
from celery_lockable.store import Store
from celery_lockable.store.commands import Reply
from celery_lockable.store.keys import Keys
from celery_lockable.store.lease import Lease, new_token

logger = logging.getLogger(__name__)

#: The most messages deferred or dropped in one ``take``, before the loop gets to do other things.
_BATCH = 10


class BrokerKeys(RedisLayout):
    """kombu's keys on a Redis broker, and our ``taken`` key, which lists a queue's unacknowledged messages."""

    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.taken = Keys(self.prefix + runtime.settings_for(app).key_prefix).serial_taken


class RedisTransport(SerialTransport):
    """Opens the serial queues of a Redis broker. Its readers share one watcher."""

    def __init__(self, app: App, store: Store) -> None:
        self.app, self.lease = app, store.settings.lease
        self.server, self.keys = runtime.broker_server(app), BrokerKeys(app)
        #: The tags of unacknowledged messages.
        self.at_work: set[str] = set()
        self.watcher = QueueWatcher(self.server, self.lease / 3, self._keep_invisible)

    def check(self, queue: Queue) -> None:
        exchanges = [queue.exchange, *(binding.exchange for binding in queue.bindings)]
        if any(exchange is not None and exchange.type == "fanout" for exchange in exchanges):
            raise ConfigurationError(
                f"the serial queue {queue.name!r} has a fanout exchange, which Redis does not queue"
            )

    def open(self, queue: Queue, lease: Lease, notify: Callable[[], None]) -> RedisReader:
        self.watcher.start()
        return RedisReader(self, queue.name, notify)

    def stop(self) -> None:
        self.watcher.stop()

    def _keep_invisible(self) -> None:
        """Put off the visibility timeout of messages in progress, or kombu would take a long task's for lost."""
        if pairs := [part for tag in list(self.at_work) for part in (time() + self.lease, tag)]:
            self.server.execute(("ZADD", self.keys.unacked_index, "XX", *pairs))


class RedisReader(QueueReader):
    """Reads one owned queue of a Redis broker."""

    def __init__(self, transport: RedisTransport, name: str, notify: Callable[[], None]) -> None:
        super().__init__(transport.app, name, notify)
        self._transport = transport
        self._keys = (transport.keys.taken(name), transport.keys.unacked, transport.keys.unacked_index)
        self._watch = Watch(transport.keys.lists(name), self._keys[0], notify)
        self._take_keys, self._quoted = (*self._keys, *self._watch.lists), json.dumps(name)
        self._unsent_acks: deque[str] = deque()
        self._tag, self._closed_at = "", 0.0

    def take(self) -> LocalMessage | None:
        try:
            self._send_acks()
            for _ in range(_BATCH):
                reply = self._take_next()
                self._set_fault(None)
                if self._closed_at:  # the queue has passed on meanwhile, and its new owner looks in `taken`
                    return None
                if len(reply) < 3:
                    self._transport.watcher.watch(self._watch, float(reply[0]) if reply else None)
                    return None
                if message := self._if_due(reply[0].decode(), reply[1], redelivered=bool(reply[2])):
                    return message
        except LockableError as error:
            self._set_fault(f"The broker failed: {str(error).removeprefix('Redis is unavailable: ')}")
            self._transport.watcher.watch(self._watch, time() + 0.5, only_then=True)
        else:
            self._notify()
        return None

    def _take_next(self) -> Reply:
        """Run the script that takes the next message.

        The new tag is in ``at_work`` before the reply is read, as under gevent another greenlet may block until then.
        """
        transport, tag, now = self._transport, new_token(), time()
        transport.at_work.add(tag)
        try:
            return transport.server.run("serial/take", self._take_keys, tag, now, now + transport.lease, self._quoted)
        finally:
            transport.at_work.discard(tag)

    def close(self) -> bool:
        """Stop reading. Return False while an acknowledgement is unsent, but after a lease let its task run again."""
        self._transport.watcher.unwatch(self._watch)
        self._closed_at = self._closed_at or monotonic()
        with suppress(LockableError):
            self._send_acks()
        if self._unsent_acks and monotonic() < self._closed_at + self._transport.lease:
            return False
        self._transport.at_work.discard(self._tag)
        return True

    def _if_due(self, tag: str, entry: bytes, *, redelivered: bool) -> LocalMessage | None:
        """Return the entry as a message if it is due. Otherwise defer it, or drop it if it cannot be read."""
        try:
            message = unacked_message(tag, entry, self._accept, self._settle)
        except Exception as error:
            if shutdown.is_cold():
                raise
            logger.error("Dropped an item of the serial queue %r that is no message: %r", self._name, error)
            self._transport.server.run("serial/settle", self._keys, tag)
            return None
        if due := due_at(self._app, message):
            self._transport.server.run("serial/settle", self._keys, tag, due, due + self._transport.lease)
            return None
        if redelivered:
            message.delivery_info["redelivered"] = True
        self._transport.at_work.add(tag)
        if tag != self._tag:  # a requeued message usually comes back under a new tag
            self._transport.at_work.discard(self._tag)
        self._tag = tag
        return message

    def _settle(self, message: LocalMessage, outcome: str) -> None:
        if outcome != "REQUEUED":  # else it is still first in `taken`
            self._unsent_acks.append(message.delivery_tag)
            with suppress(LockableError):
                self._send_acks()

    def _send_acks(self) -> None:
        for tag in list(self._unsent_acks):
            self._transport.server.run("serial/settle", self._keys, tag)
            self._transport.at_work.discard(tag)
            with suppress(ValueError):  # another thread was quicker
                self._unsent_acks.remove(tag)
