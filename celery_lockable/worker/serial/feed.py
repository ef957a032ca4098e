"""What the desk of a serial queue needs from a broker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from celery_lockable.worker.message import OwnMessage


class Source(Protocol):
    """One queue, for as long as this worker owns it."""

    def take(self) -> OwnMessage | None:
        """The next message that is due, a requeued one first. After None, it rings when there may be one."""

    def close(self) -> bool:
        """Leave every unacknowledged message to the next owner. False means not yet: call again."""


class Feed(Protocol):
    def check(self, queue: Any) -> None:
        """Raise ConfigurationError if this broker cannot serve the queue in order."""

    def open(self, queue: Any, ring: Callable[[], None]) -> Source: ...

    def stop(self) -> None: ...
