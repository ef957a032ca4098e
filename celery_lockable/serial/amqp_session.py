"""One channel to a serial queue on RabbitMQ, and the messages that its owner holds while that channel lasts."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from time import monotonic
from typing import Any

from amqp import Channel
from kombu.utils import json

from celery_lockable.compat.brokers import catch_channel_error
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.store.lease import new_token


@dataclass(eq=False)
class Held:
    """A message that is not yet acknowledged. It has an ``entry`` once Redis keeps it in the broker's place."""

    body: bytes | str
    properties: dict[str, Any]
    delivery_info: dict[str, Any]
    entry: bytes | None = None

    @classmethod
    def decode(cls, entry: bytes) -> Held:
        _, body, properties, delivery_info = json.loads(entry)
        return cls(body, properties, delivery_info | {"redelivered": True}, entry)

    def encode(self) -> bytes:
        body = self.body if isinstance(self.body, str) else bytes(self.body)
        return str(json.dumps([new_token(), body, self.properties, self.delivery_info])).encode()

    @property
    def tag(self) -> int:
        return int(self.delivery_info["delivery_tag"])

    @property
    def returns(self) -> int:
        """How often the message has gone back to a quorum queue. A classic queue does not count this."""
        count = (self.properties.get("application_headers") or {}).get("x-delivery-count")
        return count if isinstance(count, int) and self.delivery_info["redelivered"] else 0


class Session:
    """One channel and its unacknowledged messages. All of this state is void once the channel is gone."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        catch_channel_error(channel, self._on_close)
        #: Why the broker closed the channel or cancelled its consumer.
        self.error: str | None = None
        self.ready: deque[LocalMessage] = deque()
        self.deferred: list[tuple[float, int, LocalMessage]] = []
        self.settling: deque[tuple[Held, LocalMessage, str]] = deque()
        #: The messages to move to Redis now, and those to move there if the queue changes hands.
        self.save_now: dict[Held, None] = {}
        self.save_on_close: dict[Held, None] = {}
        #: The identities of the messages read from Redis. If their last owner died at once, the broker has them too.
        self.saved: list[tuple[object, ...]] = []
        self.tag: str | None = None
        self.deferred_on_tag = 0
        self.opened = self.next_try = monotonic()
        self.warned = False

    def on_cancel(self, tag: str) -> None:
        self.error = "The broker cancelled the consumer, as it does when a queue is deleted"

    def _on_close(self, text: str) -> None:
        self.error = f"The broker closed the channel: {text}"
