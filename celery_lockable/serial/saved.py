"""Messages that a serial queue's owner has moved from RabbitMQ to Redis, as a quorum queue might drop or reorder them.

They were at the head of the queue, so each owner runs them before it runs those in the broker.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kombu.utils import json

from celery_lockable.store import Store
from celery_lockable.store.lease import Lease, new_token


@dataclass(eq=False)
class AmqpMessage:
    """An unacknowledged message from RabbitMQ. It has an ``entry`` once Redis keeps it in the broker's place."""

    body: bytes | str
    properties: dict[str, Any]
    delivery_info: dict[str, Any]
    entry: bytes | None = None

    @classmethod
    def decode(cls, entry: bytes) -> AmqpMessage:
        _, body, properties, delivery_info = json.loads(entry)
        return cls(body, properties, delivery_info | {"redelivered": True}, entry)

    def encode(self) -> bytes:
        body = self.body if isinstance(self.body, str) else bytes(self.body)
        return str(json.dumps([new_token(), body, self.properties, self.delivery_info])).encode()

    @property
    def tag(self) -> int:
        return int(self.delivery_info["delivery_tag"])

    @property
    def returns(self) -> int:
        """How often the message has gone back to a quorum queue. A classic queue does not count this."""
        count = (self.properties.get("application_headers") or {}).get("x-delivery-count")
        return count if isinstance(count, int) and self.delivery_info["redelivered"] else 0


class SavedMessages:
    """One serial queue's saved messages: a sorted set, oldest first."""

    def __init__(self, store: Store, queue: str) -> None:
        self._server, self._leases = store.server, store.keys.serial.leases
        self._key = store.keys.serial_saved(queue)

    def add(self, message: AmqpMessage, lease: Lease) -> bool:
        """Save a message after the others. If the owner's lease is gone, save nothing and return False."""
        entry = message.encode()
        if self._server.run("serial/save", (self._leases, self._key), lease.token, entry):
            message.entry = entry
        return message.entry is not None

    def remove(self, entry: bytes) -> None:
        self._server.execute(("ZREM", self._key, entry))

    def read(self) -> list[AmqpMessage]:
        return [AmqpMessage.decode(entry) for entry in self._server.execute(("ZRANGE", self._key, 0, -1))[0]]

    def count(self) -> int:
        return int(self._server.execute(("ZCARD", self._key))[0])
