"""The brokers' side of kombu and py-amqp: how Redis keeps messages, how AMQP frames are read, and batches."""

from __future__ import annotations

import base64
import os
from bisect import bisect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from amqp import Channel, Connection, spec
from kombu.transport import redis
from kombu.utils import json

from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.types import App

KOMBU_OPTIONS = ("global_keyprefix", "unacked_key", "unacked_index_key", "sep", "priority_steps")

#: A callback that is given None once the broker has the message, or else the reason why the message was not sent.
OnOutcome = Callable[[BaseException | None], None]


_encode: Callable[[object], str] = json.JSONEncoder().encode


class RedisLayout:
    """The names of kombu's keys in a Redis broker.

    A queue is a list for each priority. A fetched message waits in the hash ``unacked`` until it is settled.
    """

    def __init__(self, app: App) -> None:
        given = app.connection_for_read().transport_options
        options = [getattr(redis.Channel, name) if given.get(name) is None else given[name] for name in KOMBU_OPTIONS]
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


def has_unread_frames(connection: Connection) -> bool:
    """Whether bytes have arrived that do not make the socket readable, because TLS or py-amqp buffers them."""
    return bool(connection.transport._read_buffer or (connection.ssl and connection.sock.pending()))


def read_frames(connection: Connection) -> None:
    """Handle the frames that have arrived. It waits only for the rest of a frame that has begun."""
    if not has_unread_frames(connection):
        with suppress(TimeoutError):
            connection.blocking_read(timeout=0)
    while has_unread_frames(connection):
        connection.blocking_read()


def catch_channel_error(channel: Channel, on_error: Callable[[str], None]) -> None:
    """Send this channel's errors to ``on_error``. py-amqp would raise them in whichever channel awaits a reply."""

    def on_close(code: int, text: str, *method: int) -> None:
        on_error(text)
        channel.send_method(spec.Channel.CloseOk)
        if not channel.is_closing:
            channel.collect()  # which also ends any wait for a reply on it

    channel._callbacks[spec.Channel.Close] = on_close


class BatchDiscarded(Exception):
    """The call was made inside a ``producer.batch()`` that was discarded."""


def when_published(producer: object, on_outcome: OnOutcome) -> None:
    """Report on the message that ``producer`` has just been given: at once, unless a batch is keeping it back."""
    batch = getattr(getattr(producer, "_batch_local", None), "current", None)
    if batch and batch.session and batch.session._buffered:
        if not hasattr(batch.session, "lockable_awaiting"):
            batch.session.lockable_awaiting = _hook(batch.session)
        batch.session.lockable_awaiting.append(on_outcome)
    else:
        on_outcome(None)


def _hook(session: Any) -> list[OnOutcome]:
    """Wrap the batch's ``flush`` and ``close``, and return the list of callbacks that they report to."""
    flush, close = session.flush, session.close
    awaiting: list[OnOutcome] = []

    def report(error: BaseException | None) -> None:
        reported, awaiting[:] = list(awaiting), []
        for on_outcome in reported:
            on_outcome(error)

    def flush_and_report() -> None:
        flush()
        report(None)

    def close_and_report() -> None:
        close()
        report(BatchDiscarded("the batch that held this call was discarded, or could not be sent"))

    session.flush, session.close = flush_and_report, close_and_report
    return awaiting
