"""What the desk of a serial queue needs from a broker."""

from __future__ import annotations

from collections.abc import Callable
from time import time
from typing import Any, Protocol

from kombu import Message

from celery_lockable.calls.timing import delay_of
from celery_lockable.worker.gate import fields_of


class SerialMessage(Message):  # type: ignore[misc]
    """Any thread may settle it, and only the first word counts. A requeued one stays at the front of its queue."""

    def __init__(self, settle: Callable[[SerialMessage, str], None], **parts: Any) -> None:
        super().__init__(**parts)
        self._settle = settle

    def ack(self, multiple: bool = False) -> None:
        self._settle_once("ACK")

    def reject(self, requeue: bool = False) -> None:
        self._settle_once("REQUEUED" if requeue else "REJECTED")

    def requeue(self) -> None:
        self._settle_once("REQUEUED")

    def due_at(self, app: Any) -> float | None:
        """The Unix time of its ETA, if that is still to come."""
        delay = delay_of(app, {"eta": fields_of(self).get("eta")})
        return time() + delay if delay else None

    def _settle_once(self, outcome: str) -> None:
        if not self.acknowledged:
            self._state = outcome
            self._settle(self, outcome)


class Source(Protocol):
    """One queue, for as long as this worker owns it."""

    def take(self) -> SerialMessage | None:
        """The next message that is due. After None, the source rings when there may be one."""

    def close(self) -> bool:
        """Leave every unacknowledged message to the next owner. False means not yet: call again."""


class Feed(Protocol):
    def check(self, queue: Any) -> None:
        """Raise ConfigurationError if this broker cannot serve the queue in order."""

    def open(self, queue: Any, ring: Callable[[], None]) -> Source: ...

    def stop(self) -> None: ...
