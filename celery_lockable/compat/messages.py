"""Messages that we make ourselves, with kombu's class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kombu import Message


def set_body(message: Message, body: bytes, expires: object) -> None:
    """Give a received message another body and expiry, before Celery reads it."""
    message.body, message._decoded_cache, message.headers["expires"] = body, None, expires


class LocalMessage(Message):  # type: ignore[misc]
    """A message that did not come through Celery's consumer.

    Any thread may acknowledge or reject it. Later calls are ignored.
    """

    def __init__(self, settle: Callable[[LocalMessage, str], None], **parts: Any) -> None:
        super().__init__(**parts)
        self._settle = settle

    def ack(self, multiple: bool = False) -> None:
        self._settle_once("ACK")

    def reject(self, requeue: bool = False) -> None:
        self._settle_once("REQUEUED" if requeue else "REJECTED")

    def requeue(self) -> None:
        self._settle_once("REQUEUED")

    def _settle_once(self, outcome: str) -> None:
        if not self.acknowledged:
            self._state = outcome
            self._settle(self, outcome)
