"""A batch is one call, to which later callers add their items until it starts.

Redis keeps the first caller's whole message. Of each later caller it keeps a *part*: a label, a line break and the
message's body. Redis never reads a body, so any serializer works. The worker that starts the batch checks each body as
Celery would, and joins the items.
"""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple, cast

from kombu import serialization

from celery_lockable.compat.types import App
from celery_lockable.model.header import HEADER, Header, MalformedHeader, parse
from celery_lockable.model.message import seconds_until
from celery_lockable.model.second_calls import Batch
from celery_lockable.model.stored_message import StoredMessage, parts_of
from celery_lockable.scheduler import Addition
from celery_lockable.settings import Settings
from celery_lockable.store.lease import millis
from celery_lockable.text import plural

logger = logging.getLogger(__name__)


def describe_part(
    settings: Settings, header: Header, batch: Batch, new: Addition, message: StoredMessage
) -> dict[str, object]:
    """Describe one call's part for the scheduler. Only calls of one ``kind`` can share a message and a result."""
    ignores_result = bool(message.headers.get("ignore_result"))
    return {
        "key": batch.key,
        "kind": f"{new.group.name} {message.content_type} {message.content_encoding} {ignores_result}",
        "label": json.dumps([header.items_at, message.headers.get("compression"), message.headers.get("expires")]),
        "items": batch.items,
        "size": batch.size,
        "bytes": len(message.plain_body),
        "most_bytes": settings.lane_max_message_bytes,
        "wait": millis(batch.wait),
    }


class _Part(NamedTuple):
    """One caller's share of a batch, decoded."""

    payload: Any
    items_at: int | str
    items: list[object]
    expires: object


def whole_message(app: App, data: bytes) -> StoredMessage:
    """Read a call's stored message. For a batch, that is its first caller's, with the items of all its callers.

    Raise MalformedHeader if the message is unusable.
    """
    first, (_, *later) = StoredMessage.decode(data), parts_of(data)
    parts = _readable_parts(app, first, later) if later else []
    if not parts:  # if no part can be read, Celery will report why
        return first
    payload, items_at = _changeable(parts[0].payload), parts[0].items_at
    _arguments_with(payload, items_at)[items_at] = [item for part in parts for item in part.items]
    expires = max((part.expires for part in parts), key=lambda moment: seconds_until(app, moment) or inf)
    if isinstance(payload, dict):  # Celery's first protocol
        payload |= {"id": first.task_and_id()[1], "expires": expires}
    else:
        first.headers["expires"] = expires
    try:
        return first.with_payload(payload)
    except Exception as error:
        raise MalformedHeader(f"this worker cannot encode a batch as {first.content_type}: {error!r}") from error


def _readable_parts(app: App, first: StoredMessage, later: list[bytes]) -> list[_Part]:
    """Decode each caller's part. Leave out those that Celery would refuse, as for a bad signature, and log that."""
    accept = serialization.prepare_accept_content(app.conf.accept_content)
    callers = [(first, parse(first.headers[HEADER]).get("items_at"), first.headers.get("expires"))]
    for label, _, body in (part.partition(b"\n") for part in later):
        items_at, packing, expires = json.loads(label)
        callers.append((replace(first, headers={"compression": packing}, body=body), items_at, expires))
    parts, errors = [], []
    for message, place, expires in callers:
        try:
            payload, items_at = message.payload(accept), cast("int | str", place)
            expiry = payload.get("expires") if isinstance(payload, dict) else expires
            parts.append(_Part(payload, items_at, list(_arguments_with(payload, items_at)[items_at]), expiry))
        except Exception as error:
            errors.append(f"{error!r:.200}")
    if parts and errors:
        batch, left_out = "{}[{}]".format(*first.task_and_id()), plural(len(errors), "call")
        logger.error("The batch %s runs without %s that this worker cannot read: %s", batch, left_out, errors[0])
    return parts


def _changeable(payload: Any) -> Any:
    """Return the payload with lists in place of the tuples that pickle keeps."""
    if isinstance(payload, dict):
        return payload | {"args": list(payload["args"])}
    return [list(payload[0]), *payload[1:]]


def _arguments_with(payload: Any, items_at: int | str | None) -> Any:
    """Return the payload's ``args`` or its ``kwargs``, whichever has the items."""
    if isinstance(items_at, str):
        return payload["kwargs" if isinstance(payload, dict) else 1]
    return payload["args" if isinstance(payload, dict) else 0]
