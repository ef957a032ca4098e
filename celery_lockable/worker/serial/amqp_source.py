"""One serial queue on RabbitMQ. Only the feed's thread talks to the broker, in :meth:`AmqpSource.tend`."""

from __future__ import annotations

import heapq
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic, time
from typing import Any

from kombu.serialization import prepare_accept_content

from celery_lockable.calls.header import HEADER
from celery_lockable.worker.message import OwnMessage, fields_of

logger = logging.getLogger(__name__)

_PREFETCH = 8
_WARN_AFTER = 30


class _Session:
    """What belongs to one channel, and is void once that is gone."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.ready: deque[OwnMessage] = deque()
        self.deferred: list[tuple[float, int, OwnMessage]] = []
        self.settling: deque[tuple[OwnMessage, str]] = deque()
        self.tag: str | None = None
        self.deferred_on_tag = 0
        self.opened = self.next_try = monotonic()
        self.warned = False


class AmqpSource:
    """``unconfirmed`` names the messages settled here whose acknowledgements the broker may not have."""

    def __init__(
        self, app: Any, queue: Any, ring: Callable[[], None], wake_feed: Callable[[], None], unconfirmed: deque[Any]
    ) -> None:
        self._app, self._queue, self._ring, self._wake_feed = app, queue, ring, wake_feed
        self._unconfirmed = unconfirmed
        self._accept = prepare_accept_content(app.conf.accept_content)
        has_priorities = queue.max_priority or "x-max-priority" in (queue.queue_arguments or {})
        self._prefetch = 1 if has_priorities else _PREFETCH
        self._session: _Session | None = None
        self._awaited = self._closing = self.closed = False

    def take(self) -> OwnMessage | None:
        """Not until the broker has the last acknowledgement, or a crash could repeat that task after this one."""
        self._awaited = True
        while (session := self._session) and session.ready and not session.settling:
            message = session.ready.popleft()
            if not self._is_settled_copy(message):
                self._awaited = False
                return message
            message.ack()
        return None

    def close(self) -> bool:
        if not self._closing:
            self._closing = True
            self._wake_feed()
        return self.closed

    def reset(self) -> None:
        """The connection is gone."""
        self._session, self.closed = None, self._closing

    def tend(self, connection: Any) -> None:
        if self._closing:
            return self._close()
        if (session := self._session) is None:
            session = self._session = _Session(connection.channel())
            self._queue(session.channel).declare()
            session.channel.basic_qos(0, self._prefetch, False)
        self._confirm(session)
        if session.tag is None:
            self._consume_if_alone(session)
        while session.deferred_on_tag >= self._prefetch:  # a new consumer gets a new prefetch window
            session.channel.basic_cancel(session.tag)
            self._consume(session)
        while session.deferred and session.deferred[0][0] <= time():
            session.ready.append(heapq.heappop(session.deferred)[2])
        self._ring_if_awaited(session)

    def _ring_if_awaited(self, session: _Session) -> None:
        if self._awaited and session.ready and not session.settling:
            self._awaited = False
            self._ring()

    def _confirm(self, session: _Session) -> None:
        while session.settling:
            message, outcome = session.settling[0]
            if outcome == "ACK":
                session.channel.basic_ack(message.delivery_tag)
            else:
                session.channel.basic_reject(message.delivery_tag, requeue=False)
            session.channel.basic_qos(0, self._prefetch, False)  # unlike those two, it has a reply
            with suppress(ValueError):
                self._unconfirmed.remove(_identity(message))
            session.settling.popleft()

    def _is_settled_copy(self, message: OwnMessage) -> bool:
        if not self._unconfirmed or (identity := _identity(message)) not in self._unconfirmed:
            return False
        self._unconfirmed.remove(identity)
        return bool(message.delivery_info.get("redelivered"))

    def _consume_if_alone(self, session: _Session) -> None:
        """The last owner's channel may still hold the first messages."""
        now = monotonic()
        if now < session.next_try:
            return
        if not session.channel.queue_declare(self._queue.name, passive=True).consumer_count:
            return self._consume(session)
        session.next_try = now + min((now - session.opened) / 10, 1)
        if now > session.opened + _WARN_AFTER and not session.warned:
            session.warned = True
            logger.warning("The serial queue %r waits for a consumer without the lock to leave", self._queue.name)

    def _consume(self, session: _Session) -> None:
        session.deferred_on_tag = 0
        session.tag = session.channel.basic_consume(
            self._queue.name, callback=partial(self._receive, session), arguments=self._queue.consumer_arguments
        )

    def _message(self, session: _Session, raw: Any) -> OwnMessage:
        properties = raw.properties
        return OwnMessage(
            partial(self._settle, session, raw),
            body=raw.body,
            delivery_tag=raw.delivery_tag,
            content_type=properties.get("content_type"),
            content_encoding=properties.get("content_encoding"),
            headers=properties.get("application_headers"),
            properties=properties,
            delivery_info=raw.delivery_info,
            accept=self._accept,
        )

    def _receive(self, session: _Session, raw: Any) -> None:
        message = self._message(session, raw)
        if due := message.due_at(self._app):
            session.deferred_on_tag += 1
            heapq.heappush(session.deferred, (due, raw.delivery_tag, message))
        else:
            session.ready.append(message)
            self._ring_if_awaited(session)

    def _settle(self, session: _Session, raw: Any, message: OwnMessage, outcome: str) -> None:
        if outcome == "REQUEUED":
            raw.delivery_info["redelivered"] = True
            session.ready.appendleft(self._message(session, raw))
        else:
            self._unconfirmed.append(_identity(message))
            session.settling.append((message, outcome))
            self._wake_feed()

    def _close(self) -> None:
        if session := self._session:
            self._confirm(session)
            for message in filter(self._is_settled_copy, list(session.ready)):
                session.channel.basic_ack(message.delivery_tag)
            session.channel.close()
        self.reset()


def _identity(message: OwnMessage) -> tuple[Any, ...]:
    fields = fields_of(message)
    return fields.get("id"), fields.get("retries"), message.headers.get(HEADER), hash(message.body)
