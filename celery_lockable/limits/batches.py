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
from typing import Any

from kombu import serialization

from celery_lockable.compat.types import App
from celery_lockable.model.header import Header
from celery_lockable.model.second_calls import Batch
from celery_lockable.model.stored_message import StoredMessage, parts_of
from celery_lockable.model.timing import seconds_until
from celery_lockable.settings import Settings
from celery_lockable.store.lease import millis
from celery_lockable.store.scheduler import Addition

logger = logging.getLogger(__name__)


def describe_part(
    settings: Settings, header: Header, batch: Batch, new: Addition, message: StoredMessage
) -> dict[str, object]:
    """Describe one call's part for the scheduler. Only calls of one ``kind`` can share a message."""
    return {
        "key": batch.key,
        "kind": f"{new.group.name} {message.content_type} {message.content_encoding}",
        "label": json.dumps([header.items_at, message.headers.get("compression"), message.headers.get("expires")]),
        "items": batch.items,
        "size": batch.size,
        "bytes": len(message.plain_body),
        "most_bytes": settings.lane_max_message_bytes,
        "wait": millis(batch.wait),
    }


def whole_message(app: App, data: bytes) -> StoredMessage:
    """Read a call's stored message. For a batch, that is its first caller's, with the items of all its callers."""
    first, (_, *later) = StoredMessage.decode(data), parts_of(data)
    if not later:
        return first
    accept = serialization.prepare_accept_content(app.conf.accept_content)
    callers, expiries = [(first, first.header().items_at)], [first.headers.get("expires")]
    for label, _, body in (part.partition(b"\n") for part in later):
        items_at, packing, expires = json.loads(label)
        callers.append((replace(first, headers={"compression": packing}, body=body), items_at))
        expiries.append(expires)
    payload: Any = None
    items: list[object] = []
    errors = []
    for message, items_at in callers:
        try:
            its_payload = _changeable(message.payload(accept))
            arguments = _arguments_with(its_payload, items_at)
            items += arguments[items_at]
        except Exception as error:
            errors.append(type(error).__name__)
            continue
        if payload is None:
            payload, arguments[items_at] = its_payload, items
    if payload is None:  # Celery will report why
        return first
    if errors:
        batch = "{}[{}]".format(*first.task_and_id())
        logger.error(
            "The batch %s runs without %d calls whose messages cannot be read: %s", batch, len(errors), errors[0]
        )
    if isinstance(payload, dict):  # Celery's first protocol
        payload["id"] = first.task_and_id()[1]
    whole = first.with_payload(payload)
    if expiries[0]:  # a batch expires with its last item
        whole.headers["expires"] = max(expiries, key=lambda moment: seconds_until(app, moment) or inf)
    return whole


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
