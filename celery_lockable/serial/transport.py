"""What an owned serial queue needs from a broker."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Protocol

from kombu import Queue

from celery_lockable.compat.messages import LocalMessage
from celery_lockable.store.lease import Lease

logger = logging.getLogger(__name__)


class Fault:
    """Why the owner cannot read a queue, if it cannot. Each reason is logged once, and ``check`` shows it."""

    def __init__(self, queue: str) -> None:
        self._queue = queue
        self.reason: str | None = None

    def report(self, reason: str) -> None:
        if reason != self.reason:
            logger.error("Cannot read the serial queue %r, and will keep trying. %s", self._queue, reason)
        self.reason = reason

    def clear(self) -> None:
        if self.reason:
            logger.info("The serial queue %r can be read again", self._queue)
        self.reason = None


class QueueReader(Protocol):
    """Fetches one queue's messages, for as long as this worker owns the queue."""

    fault: Fault

    def take(self) -> LocalMessage | None:
        """Return the next due message, a requeued one first. After None, call ``notify`` when there may be one.

        Give a message its ``accept`` as you make it. kombu keeps the first decoding, and never checks that again.
        """

    def close(self) -> bool:
        """Leave every unacknowledged message to the next owner. False means not yet: call again."""


class SerialTransport(Protocol):
    """Opens readers of serial queues on one kind of broker."""

    def check(self, queue: Queue) -> None:
        """Raise ConfigurationError if this broker cannot serve the queue in order."""

    def open(self, queue: Queue, lease: Lease, notify: Callable[[], None]) -> QueueReader: ...

    def stop(self) -> None: ...
