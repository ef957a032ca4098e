"""A finished message, as the scheduler keeps it: a head with its route and headers, a newline, and the body's bytes.

The head is JSON. It is compressed and written in base64, as it would otherwise be most of a waiting call's memory.
"""

from __future__ import annotations

import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from json import JSONDecoder
from typing import Any

from celery.app.task import Context
from kombu import compression, serialization
from kombu.utils import json
from kombu.utils.encoding import str_to_bytes

from celery_lockable.compat.types import App, Message, Producer
from celery_lockable.model.header import CALL_OPTIONS, HEADER, Header, MalformedHeader, parse

#: The options of ``Producer.publish`` that belong to one publish, and not to the message.
PUBLISH_OPTIONS = ("retry", "retry_policy", "timeout", "confirm_timeout")

# `expiration` is left out too. With it, a broker would drop the message in silence and leave its slot taken.
# Without it, a worker reads the `expires` header, records the call as revoked and frees the slot.
_NOT_PROPERTIES = frozenset(
    {"exchange", "routing_key", "serializer", "compression", "declare", "headers", "expiration", "redelivered"}
    | {"application_headers", "content_type", "content_encoding", "body_encoding", "delivery_info", "delivery_tag"}
    | {*PUBLISH_OPTIONS, *CALL_OPTIONS}
)
_BROKER_HEADERS = ("x-death", "x-first-death", "x-last-death", "x-delivery-count", "compression", "redelivered")
_encode: Callable[[object], str] = json.JSONEncoder(separators=(",", ":")).encode
_decode = JSONDecoder(object_hook=json.object_hook).decode
_ONE_RETRY = {"retry": True, "retry_policy": {"max_retries": 1, "interval_start": 0}}
#: The text that most heads have, as zlib's dictionary. Never change it: stored calls cannot be read without it.
_COMMON_TEXT = (
    rb'["","celery","application/json","utf-8",{"lang":"py","task":"","id":"","shadow":null,"eta":null,"expires":null,'
    rb'"group":null,"group_index":null,"retries":0,"timelimit":[null,null],"root_id":"","parent_id":null,'
    rb'"argsrepr":"(,)","kwargsrepr":"{}","origin":"gen","ignore_result":false,"ignore_result":true,'
    rb'"replaced_task_nesting":0,"stamped_headers":null,"stamps":{},"lockable":"{\"v\":3,\"task\":\"\",\"id\":\"\",'
    rb"\"retries\":0,\"limits\":[{\"kind\":\"semaphore\",\"name\":\"\",\"limit\":}],\"call\":{\"id\":\"\"},\"at\":"
    rb',\"lane\":{\"key\":\"\",\"limit\":1}}"},{"delivery_mode":2,"correlation_id":"","reply_to":""}]'
)


def _compress(head: bytes) -> bytes:
    packer = zlib.compressobj(1, wbits=12, memLevel=4, zdict=_COMMON_TEXT)  # small tables are quicker to set up
    return b64encode(packer.compress(head) + packer.flush())


def _decompress(head: bytes) -> bytes:
    """Return the head's JSON. A head that version 0.1 or 0.2 stored is not compressed."""
    return head if head.startswith(b"[") else zlib.decompressobj(zdict=_COMMON_TEXT).decompress(b64decode(head))


def split_batch(data: bytes) -> list[bytes]:
    """Split what the scheduler stores for a batch: a star, then "<length>:<text>" for each caller.

    Any other call gives a list of one.
    """
    texts, start = [], 1
    with suppress(ValueError):
        while data.startswith(b"*") and start < len(data):
            colon = data.index(b":", start)
            start = colon + 1 + abs(int(data[start:colon]))
            texts.append(data[colon + 1 : start])
    return texts or [data]


def _headers(given: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in given.items() if not name.startswith(_BROKER_HEADERS)}


def _properties(given: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in given.items() if value is not None and name not in _NOT_PROPERTIES}


def request_of(headers: Mapping[str, object], properties: Mapping[str, object], payload: Any) -> Context:
    """A message as the result backend needs to see it."""
    if isinstance(payload, Mapping):  # Celery's first protocol
        fields = {"group": payload.get("taskset"), **payload}
    else:
        fields = {"args": payload[0], "kwargs": payload[1], **(payload[2] or {})}
    routing = {name: properties.get(name) for name in ("reply_to", "correlation_id")}
    return Context({**headers, **fields, **routing, "delivery_info": {}})


@dataclass
class StoredMessage:
    """A call's serialized message with its route, which can be kept in Redis and published later."""

    exchange: str
    routing_key: str
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    body: bytes

    @classmethod
    def from_publish(cls, body: object, options: Mapping[str, Any]) -> StoredMessage:
        """Build the message from the arguments of ``Producer.publish``."""
        content_type, encoding, data = serialization.dumps(body, serializer=options["serializer"])
        headers = _headers(options["headers"])
        if options.get("compression"):
            data, headers["compression"] = compression.compress(data, options["compression"])
        exchange = getattr(options["exchange"], "name", options["exchange"])
        routing = (exchange, options["routing_key"])
        return cls(*routing, content_type, encoding, headers, _properties(options), str_to_bytes(data))

    @classmethod
    def copy_of(cls, message: Message) -> StoredMessage:
        """Copy a received message, which kombu has already decompressed."""
        return cls(
            message.delivery_info.get("exchange") or "",
            message.delivery_info["routing_key"],
            message.content_type,
            message.content_encoding,
            {name: value for name, value in message.headers.items() if name not in ("compression", "x-delivery-count")},
            {name: value for name, value in message.properties.items() if name in CALL_OPTIONS}
            | _properties(message.properties),
            str_to_bytes(message.body),
        )

    @classmethod
    def from_delivery(cls, message: Message, header: Header) -> StoredMessage:
        """Copy a received message for Redis to keep. ``header`` takes the place of any call options in it."""
        copy = cls.copy_of(message)
        copy.headers, copy.properties = _headers(copy.headers) | {HEADER: header.encode()}, _properties(copy.properties)
        return copy

    def encode(self) -> bytes:
        fields = [value for name, value in vars(self).items() if name != "body"]
        return _compress(_encode(fields).encode()) + b"\n" + self.body

    @classmethod
    def decode(cls, data: bytes) -> StoredMessage:
        """Read a stored message, or raise MalformedHeader. Of a batch, read only the first caller's."""
        fields, _, body = split_batch(data)[0].partition(b"\n")
        try:
            exchange, routing_key, content_type, encoding, headers, properties = _decode(_decompress(fields).decode())
        except (ValueError, TypeError, zlib.error):
            raise MalformedHeader("a lane holds something that is not a message") from None
        return cls(exchange, routing_key, content_type, encoding, headers, properties, body)

    def task_and_id(self) -> tuple[str, str]:
        """The task's name and id, which can be read even if the rest of the header cannot."""
        fields = self.headers
        if "task" not in fields:  # Celery's first protocol has no names here
            with suppress(ValueError):
                fields = parse(fields.get(HEADER))
        return str(fields.get("task", "")), str(fields.get("id", ""))

    def header(self) -> Header:
        """Read the ``lockable`` header. Raise MalformedHeader or NewerHeader if this release cannot read it."""
        task, task_id = self.task_and_id()
        if header := Header.decode(self.headers.get(HEADER), task, task_id):
            return header
        raise MalformedHeader(f"{task}[{task_id}] was stored without its {HEADER!r} header")

    def publish(self, producer: Producer, **options: object) -> None:
        """Publish the message. Without ``options``, try twice, in case the connection died while it was idle."""
        producer.publish(
            self.body,
            exchange=self.exchange,
            routing_key=self.routing_key,
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            headers=self.headers,
            **self.properties,
            **options or _ONE_RETRY,
        )

    @property
    def plain_body(self) -> bytes:
        """The body without any compression."""
        kind = self.headers.get("compression")
        return compression.decompress(self.body, kind) if kind else self.body

    def payload(self, accept: object) -> Any:
        """Decode the body, and check any signature. ``accept`` has the content types that may be read."""
        return serialization.loads(self.plain_body, self.content_type, self.content_encoding, accept=accept)

    def with_payload(self, payload: object) -> StoredMessage:
        """Copy the message with another body, which is in the same format but not compressed."""
        _, _, data = serialization.dumps(payload, serializer=serialization.registry.type_to_name[self.content_type])
        headers = {name: value for name, value in self.headers.items() if name != "compression"}
        return replace(self, headers=headers, body=str_to_bytes(data))

    def request(self, app: App) -> Context:
        """The call, for recording its outcome. A body that this app may not read counts as having no workflow."""
        try:
            payload = self.payload(serialization.prepare_accept_content(app.conf.accept_content))
        except Exception:
            payload = ((), {}, None)
        task, task_id = self.task_and_id()
        return request_of({"task": task, "id": task_id} | self.headers, self.properties, payload)
