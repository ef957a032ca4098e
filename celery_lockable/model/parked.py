"""A finished message, as a lane keeps it: one line of JSON, then the body's bytes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from celery.app.task import Context
from kombu import compression, serialization
from kombu.utils import json
from kombu.utils.encoding import str_to_bytes

from celery_lockable.model.header import CALL_OPTIONS, HEADER, Header

#: These belong to one publish, not to the message.
PUBLISH_OPTIONS = ("retry", "retry_policy", "timeout", "confirm_timeout")

# `expiration` goes too. A broker would drop the message in silence and leave its slot taken, whereas a worker
# reads the `expires` header, records the call as revoked and frees the slot.
_NOT_PROPERTIES = frozenset(
    {"exchange", "routing_key", "serializer", "compression", "declare", "headers", "expiration", "redelivered"}
    | {"application_headers", "content_type", "content_encoding", "body_encoding", "delivery_info", "delivery_tag"}
    | {*PUBLISH_OPTIONS, *CALL_OPTIONS}
)
_BROKER_HEADERS = ("x-death", "x-first-death", "x-last-death", "x-delivery-count", "compression", "redelivered")


def _headers(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if not name.startswith(_BROKER_HEADERS)}


def _properties(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None and name not in _NOT_PROPERTIES}


def request_of(headers: Mapping[str, Any], properties: Mapping[str, Any], payload: Any) -> Context:
    """A message as the result backend needs to see it."""
    if isinstance(payload, Mapping):  # Celery's first protocol
        fields = {"group": payload.get("taskset"), **payload}
    else:
        fields = {"args": payload[0], "kwargs": payload[1], **(payload[2] or {})}
    routing = {name: properties.get(name) for name in ("reply_to", "correlation_id")}
    return Context({**headers, **fields, **routing, "delivery_info": {}})


@dataclass
class Parked:
    exchange: str
    routing_key: str
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    body: bytes

    @classmethod
    def from_publish(cls, body: Any, options: Mapping[str, Any]) -> Parked:
        """From the arguments of ``Producer.publish``."""
        content_type, encoding, data = serialization.dumps(body, serializer=options["serializer"])
        headers = _headers(options["headers"])
        if options.get("compression"):
            data, headers["compression"] = compression.compress(data, options["compression"])
        exchange = getattr(options["exchange"], "name", options["exchange"])
        routing = (exchange, options["routing_key"])
        return cls(*routing, content_type, encoding, headers, _properties(options), str_to_bytes(data))

    @classmethod
    def from_delivery(cls, message: Any, header: Header) -> Parked:
        """From a received message, which kombu has already decompressed."""
        return cls(
            message.delivery_info.get("exchange") or "",
            message.delivery_info["routing_key"],
            message.content_type,
            message.content_encoding,
            _headers(message.headers) | {HEADER: header.encode()},
            _properties(message.properties),
            str_to_bytes(message.body),
        )

    def encode(self) -> bytes:
        fields = [value for name, value in vars(self).items() if name != "body"]
        text: str = json.dumps(fields, separators=(",", ":"))
        return text.encode() + b"\n" + self.body

    @classmethod
    def decode(cls, data: bytes) -> Parked:
        fields, _, body = data.partition(b"\n")
        exchange, routing_key, content_type, encoding, headers, properties = json.loads(fields)
        return cls(exchange, routing_key, content_type, encoding, headers, properties, body)

    def header(self) -> Header:
        record = json.loads(self.headers[HEADER])
        header = Header.decode(self.headers[HEADER], record["task"], record["id"])
        assert header is not None
        return header

    def headers_with(self, ticket: str) -> dict[str, Any]:
        header = self.header()
        assert header.lane is not None
        header.lane.ticket = ticket
        return self.headers | {HEADER: header.encode()}

    def publish(self, producer: Any, ticket: str, **options: Any) -> None:
        producer.publish(
            self.body,
            exchange=self.exchange,
            routing_key=self.routing_key,
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            headers=self.headers_with(ticket),
            **self.properties,
            **options,
        )

    def request(self, app: Any) -> Any:
        """The call, for recording its outcome. A body that this app may not read counts as having no workflow."""
        body, accept = self.body, serialization.prepare_accept_content(app.conf.accept_content)
        try:
            if self.headers.get("compression"):
                body = compression.decompress(body, self.headers["compression"])
            payload = serialization.loads(body, self.content_type, self.content_encoding, accept=accept)
        except Exception:
            payload = ((), {}, None)
        header = self.header()
        return request_of({"task": header.task, "id": header.id} | self.headers, self.properties, payload)
