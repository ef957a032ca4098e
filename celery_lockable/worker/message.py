"""Messages as the gate sees them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from time import time
from typing import Any

from kombu import Message

from celery_lockable.calls.timing import delay_of


def fields_of(message: Any) -> Mapping[str, Any]:
    """Where a message keeps its task, id and ETA: the headers, or in Celery's first protocol the body."""
    fields = message.headers
    if "task" not in fields:
        with suppress(Exception):  # Celery reports a body that cannot be read
            fields = message.payload
    return fields if isinstance(fields, Mapping) else {}


def is_redelivered(message: Any) -> bool:
    """Whether the broker says so. It is a hint: some brokers never say, and the first delivery may have gone unread."""
    info = message.delivery_info
    sqs_count = info.get("sqs_message", {}).get("Attributes", {}).get("ApproximateReceiveCount", 1)
    return bool(info.get("redelivered")) or int(sqs_count) > 1


def rejections_of(message: Any) -> int:
    """How often RabbitMQ has dead-lettered it because its task rejected it."""
    deaths = message.headers.get("x-death") or ()
    return sum(death.get("count", 1) for death in deaths if death.get("reason") == "rejected")


class OwnMessage(Message):  # type: ignore[misc]
    """One that came by no channel of Celery's. Any thread may settle it, and only the first word counts."""

    def __init__(self, settle: Callable[[OwnMessage, str], None], **parts: Any) -> None:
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
