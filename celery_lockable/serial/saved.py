"""Messages that a serial queue's owner has moved from RabbitMQ to Redis, as a quorum queue might drop or reorder them.

They were at the head of the queue, so each owner runs them before it runs those in the broker.
"""

from __future__ import annotations

from celery_lockable.store import Store
from celery_lockable.store.lease import Lease


class SavedMessages:
    """One serial queue's saved messages: a sorted set, oldest first. The caller makes each entry unique."""

    def __init__(self, store: Store, queue: str) -> None:
        self._server, self._leases = store.server, store.keys.serial.leases
        self._key = store.keys.serial_saved(queue)

    def add(self, entry: bytes, lease: Lease) -> bool:
        """Save a message after the others. If the owner's lease is gone, save nothing and return False."""
        return bool(self._server.run("serial/save", (self._leases, self._key), lease.token, entry))

    def remove(self, entry: bytes) -> None:
        self._server.execute(("ZREM", self._key, entry))

    def read(self) -> list[bytes]:
        return list(self._server.execute(("ZRANGE", self._key, 0, -1))[0])

    def count(self) -> int:
        return int(self._server.execute(("ZCARD", self._key))[0])
