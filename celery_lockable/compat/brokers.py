"""How kombu keeps messages in a Redis broker."""

from __future__ import annotations

import base64
import os
from bisect import bisect
from collections.abc import Callable, Mapping
from contextlib import suppress

from kombu.transport import redis
from kombu.utils import json

from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.types import App

_OPTIONS = ("global_keyprefix", "unacked_key", "unacked_index_key", "sep", "priority_steps")
NEEDS = [("kombu.transport.redis", f"Channel.{name}") for name in _OPTIONS]

_encode: Callable[[object], str] = json.JSONEncoder().encode


class RedisLayout:
    """The names of kombu's keys in a Redis broker.

    A queue is a list for each priority. A fetched message waits in the hash ``unacked`` until it is settled.
    """

    def __init__(self, app: App) -> None:
        given = app.connection_for_read().transport_options
        options = [getattr(redis.Channel, name) if given.get(name) is None else given[name] for name in _OPTIONS]
        prefix, unacked, index, self._separator, self._steps = options
        self.prefix: str = prefix or ""
        self.unacked: str = self.prefix + unacked
        self.unacked_index: str = self.prefix + index

    def lists(self, queue: str) -> list[str]:
        """The keys of the queue's lists, in the order in which kombu reads them."""
        return [self._list(queue, step) for step in self._steps]

    def list_for(self, queue: str, priority: object) -> str:
        with suppress(TypeError, ValueError):
            step = self._steps[bisect(self._steps, max(min(int(str(priority)), 9), 0)) - 1]
            return self._list(queue, step)
        return self.list_for(queue, 0)

    def _list(self, queue: str, step: int) -> str:
        return self.prefix + queue + (f"{self._separator}{step}" if step else "")


def list_entry(
    queue: str, body: bytes, content: tuple[str, str], headers: Mapping[str, object], properties: Mapping[str, object]
) -> str:
    """A message as kombu would push it onto a queue's list. ``content`` is its type and encoding."""
    more = {"delivery_info": {"exchange": "", "routing_key": queue}, "body_encoding": "base64"}
    tag = {"delivery_tag": os.urandom(16).hex(), "priority": properties.get("priority") or 0}
    return _encode(
        {
            "body": base64.b64encode(body).decode(),
            "content-encoding": content[1],
            "content-type": content[0],
            "headers": headers,
            "properties": {**properties, **more, **tag},
        }
    )


def unacked_message(
    tag: str, entry: bytes, accept: set[str], settle: Callable[[LocalMessage, str], None]
) -> LocalMessage:
    """Read an entry of the ``unacked`` hash. Its body can be decoded only if its content type is in ``accept``."""
    payload = json.loads(entry)[0]
    properties, body = payload["properties"], payload["body"]
    return LocalMessage(
        settle,
        body=base64.b64decode(body) if properties.get("body_encoding") == "base64" else body,
        delivery_tag=tag,
        content_type=payload.get("content-type"),
        content_encoding=payload.get("content-encoding"),
        headers=dict(payload.get("headers") or {}),
        properties=properties,
        delivery_info=properties["delivery_info"],
        postencode="utf-8",
        accept=accept,
    )
