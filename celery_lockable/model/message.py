"""Reads facts from a received kombu message, such as its task, its ETA and whether it was redelivered."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from time import time
from typing import Any

from celery.app.task import Context

from celery_lockable.compat.types import App, Message
from celery_lockable.model.stored_message import request_of
from celery_lockable.model.timing import delay_of

#: A header with the Unix time at which a worker published this message again, in place of holding it.
RETURNED = "lockable_returned"


def fields_of(message: Message) -> Mapping[str, Any]:
    """Return the mapping with the message's task, id and ETA: its headers, or in Celery's first protocol its body."""
    fields = message.headers
    if "task" not in fields:
        with suppress(Exception):  # Celery reports a body that cannot be read
            fields = message.payload
    return fields if isinstance(fields, dict) else {}


def request_in(message: Message) -> Context | None:
    """The call as the result backend needs to see it, or None if the body cannot be read."""
    with suppress(Exception):
        return request_of(message.headers, message.properties, message.payload)
    return None


def is_redelivered(message: Message) -> bool:
    """Whether the broker, or a worker that published the message again, says that it was delivered before.

    This is only a hint: some brokers never say, and the first delivery may have gone unread.
    """
    info = message.delivery_info
    sqs_count = info.get("sqs_message", {}).get("Attributes", {}).get("ApproximateReceiveCount", 1)
    return bool(info.get("redelivered")) or int(sqs_count) > 1 or RETURNED in message.headers


def was_just_returned(message: Message) -> bool:
    """Whether a worker published this message again within the last half second."""
    moment = message.headers.get(RETURNED)
    return isinstance(moment, float) and abs(time() - moment) < 0.5


def rejections_of(message: Message) -> int:
    """How often RabbitMQ has dead-lettered the message because its task rejected it."""
    deaths = message.headers.get("x-death") or ()
    return sum(death.get("count", 1) for death in deaths if death.get("reason") == "rejected")


def due_at(app: App, message: Message) -> float | None:
    """The Unix time of the message's ETA, if that is still to come."""
    delay = delay_of(app, {"eta": fields_of(message).get("eta")})
    return time() + delay if delay else None
