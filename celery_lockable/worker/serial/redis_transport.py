"""Serial queues on a Redis broker. One script takes one message, so nothing is prefetched and no crash reorders."""

from __future__ import annotations

import base64
import json
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, time
from typing import Any

from kombu.transport.redis import Channel
from kombu.utils import json as kombu_json

from celery_lockable import runtime
from celery_lockable.compat import shutdown
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.model.message import due_at
from celery_lockable.store import Store
from celery_lockable.store.keys import Keys
from celery_lockable.store.lease import Lease, new_token
from celery_lockable.worker.serial.redis_watcher import QueueWatcher, Watch
from celery_lockable.worker.serial.transport import Fault

logger = logging.getLogger(__name__)

#: The most messages deferred or dropped in one step, before the loop gets to do other things.
_BATCH = 100


class BrokerKeys:
    """kombu's keys on a Redis broker, and our one beside them."""

    def __init__(self, app: Any) -> None:
        self._options = app.connection_for_read().transport_options
        self._prefix = self._option("global_keyprefix") or ""
        self._ours = Keys(self._prefix + runtime.settings_for(app).key_prefix)
        self.unacked = self._prefix + self._option("unacked_key")
        self.unacked_index = self._prefix + self._option("unacked_index_key")

    def taken(self, queue: str) -> str:
        return self._ours.serial_taken(queue)

    def lists(self, queue: str) -> list[str]:
        """In the order in which kombu reads them."""
        separator = self._option("sep")
        return [
            self._prefix + queue + (f"{separator}{step}" if step else "") for step in self._option("priority_steps")
        ]

    def _option(self, name: str) -> Any:
        value = self._options.get(name)
        return getattr(Channel, name) if value is None else value


class RedisTransport:
    def __init__(self, app: Any, store: Store) -> None:
        self.app, self.lease = app, store.settings.lease
        self.server, self.keys = runtime.broker_server(app), BrokerKeys(app)
        #: The tags of unacknowledged messages.
        self.at_work: set[str] = set()
        self.bell = QueueWatcher(self.server, self.lease / 3, self._keep_invisible)

    def check(self, queue: Any) -> None:
        exchanges = [queue.exchange, *(binding.exchange for binding in queue.bindings)]
        if any(exchange is not None and exchange.type == "fanout" for exchange in exchanges):
            raise ConfigurationError(
                f"the serial queue {queue.name!r} has a fanout exchange, which Redis does not queue"
            )

    def open(self, queue: Any, lease: Lease, ring: Callable[[], None]) -> RedisReader:
        self.bell.start()
        return RedisReader(self, queue.name, ring)

    def stop(self) -> None:
        self.bell.stop()

    def _keep_invisible(self) -> None:
        """Else kombu would take a long task's message for lost, after the visibility timeout."""
        if pairs := [part for tag in list(self.at_work) for part in (time() + self.lease, tag)]:
            self.server.execute(("ZADD", self.keys.unacked_index, "XX", *pairs))


class RedisReader:
    def __init__(self, feed: RedisTransport, name: str, ring: Callable[[], None]) -> None:
        self._feed, self._name, self._ring = feed, name, ring
        self._keys = (feed.keys.taken(name), feed.keys.unacked, feed.keys.unacked_index)
        self._watch = Watch(feed.keys.lists(name), self._keys[0], ring)
        self._take_keys, self._quoted = (*self._keys, *self._watch.lists), json.dumps(name)
        self._unsent_acks: deque[str] = deque()
        self._tag, self._closed_at = "", 0.0
        self.fault = Fault(name)

    def take(self) -> LocalMessage | None:
        try:
            self._send_acks()
            for _ in range(_BATCH):
                now = time()
                reply = self._feed.server.run(
                    "serial/take", self._take_keys, new_token(), now, now + self._feed.lease, self._quoted
                )
                self.fault.clear()
                if len(reply) < 3:
                    self._feed.bell.watch(self._watch, float(reply[0]) if reply else None)
                    return None
                if message := self._if_due(reply[0].decode(), reply[1], redelivered=bool(reply[2])):
                    return message
        except LockableError as error:
            self.fault.report(f"The broker failed: {str(error).removeprefix('Redis is unavailable: ')}")
            self._feed.bell.watch(self._watch, time() + 0.5, only_then=True)
        else:
            self._ring()
        return None

    def close(self) -> bool:
        """A task whose acknowledgement cannot be sent within a lease is left to run again."""
        self._feed.bell.unwatch(self._watch)
        self._closed_at = self._closed_at or monotonic()
        with suppress(LockableError):
            self._send_acks()
        if self._unsent_acks and monotonic() < self._closed_at + self._feed.lease:
            return False
        self._feed.at_work.discard(self._tag)
        return True

    def _if_due(self, tag: str, entry: bytes, *, redelivered: bool) -> LocalMessage | None:
        try:
            message = self._decode(tag, entry, redelivered)
        except Exception as error:
            if shutdown.is_cold():
                raise
            logger.error("Dropped an item of the serial queue %r that is no message: %r", self._name, error)
            self._feed.server.run("serial/settle", self._keys, tag)
            return None
        if due := due_at(self._feed.app, message):
            self._feed.server.run("serial/settle", self._keys, tag, due, due + self._feed.lease)
            return None
        self._tag = tag
        self._feed.at_work.add(tag)
        return message

    def _decode(self, tag: str, entry: bytes, redelivered: bool) -> LocalMessage:
        payload = kombu_json.loads(entry)[0]
        properties, body = payload["properties"], payload["body"]
        delivery_info = properties["delivery_info"]
        if redelivered:
            delivery_info["redelivered"] = True
        return LocalMessage(
            self._settle,
            body=base64.b64decode(body) if properties.get("body_encoding") == "base64" else body,
            delivery_tag=tag,
            content_type=payload.get("content-type"),
            content_encoding=payload.get("content-encoding"),
            headers=dict(payload.get("headers") or {}),
            properties=properties,
            delivery_info=delivery_info,
            postencode="utf-8",
        )

    def _settle(self, message: LocalMessage, outcome: str) -> None:
        if outcome != "REQUEUED":  # else it is still first in `taken`
            self._unsent_acks.append(message.delivery_tag)
            with suppress(LockableError):
                self._send_acks()

    def _send_acks(self) -> None:
        for tag in list(self._unsent_acks):
            self._feed.server.run("serial/settle", self._keys, tag)
            self._feed.at_work.discard(tag)
            with suppress(ValueError):  # another thread was quicker
                self._unsent_acks.remove(tag)
