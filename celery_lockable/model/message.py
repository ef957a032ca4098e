"""Reads facts from a kombu message, such as its task, when it is due or expires, and whether it was redelivered."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from time import time
from typing import Any, cast

from celery.app.task import Context
from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_lockable.compat.types import App, Message
from celery_lockable.model.stored_message import request_of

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


def seconds_until(app: App, moment: object) -> float | None:
    """Return the seconds until ``moment``, or None if it is missing or invalid. Celery reports an invalid one.

    ``moment`` is as Celery takes it: seconds from now, a datetime or ISO text.
    """
    if moment is None:
        return None
    try:
        if isinstance(moment, (str, datetime)):
            return float(maybe_make_aware(maybe_iso8601(moment), app.timezone).timestamp()) - time()
        return float(cast(float, moment))
    except (TypeError, ValueError, OverflowError, AttributeError):
        return None


def delay_of(app: App, fields: Mapping[str, object]) -> float:
    """Seconds until a call is due, from its options or its message's headers."""
    return max(seconds_until(app, fields.get("countdown") or fields.get("eta")) or 0, 0)


def has_expired(app: App, fields: Mapping[str, object]) -> bool:
    return (seconds_until(app, fields.get("expires")) or 0) < 0


def longest_wait(app: App, period: float, fields: Mapping[str, object]) -> float:
    """How long a lock may wait in the broker with its call."""
    wait, expires = period + delay_of(app, fields), seconds_until(app, fields.get("expires"))
    return wait if expires is None else min(wait, expires)
