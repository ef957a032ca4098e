"""One serial queue on RabbitMQ. The feed's thread does all the talking; other threads post commands to it."""

from __future__ import annotations

import heapq
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic, time
from typing import Any

from kombu.serialization import prepare_accept_content

from celery_lockable.calls.header import HEADER
from celery_lockable.worker.gate import fields_of
from celery_lockable.worker.serial.feed import SerialMessage

logger = logging.getLogger(__name__)

_PREFETCH = 8
_WARN_AFTER = 30


class _Session:
    """What belongs to one channel, and is void once that is gone."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.ready: deque[SerialMessage] = deque()
        self.deferred: list[tuple[float, int, SerialMessage]] = []
        self.tag: str | None = None
        self.deferred_on_tag = 0
        self.opened = self.next_try = monotonic()
        self.warned = False


class AmqpSource:
    """``settled`` names the last messages settled here, whose acknowledgements a broken connection may have lost."""

    def __init__(
        self,
        app: Any,
        queue: Any,
        ring: Callable[[], None],
        post: Callable[[Callable[[], None]], None],
        settled: deque[Any],
    ) -> None:
        self._app, self._queue, self._ring, self._post, self._settled = app, queue, ring, post, settled
        self._accept = prepare_accept_content(app.conf.accept_content)
        has_priorities = queue.max_priority or "x-max-priority" in (queue.queue_arguments or {})
        self._prefetch = 1 if has_priorities else _PREFETCH
        self._session: _Session | None = None
        self._awaited = self._closing = self._closed = False

    def take(self) -> SerialMessage | None:
        self._awaited = True
        while (session := self._session) and session.ready:
            message = session.ready.popleft()
            if not self._is_settled_copy(message):
                self._awaited = False
                return message
            message.ack()
        return None

    def close(self) -> bool:
        """Wait for the last acknowledgement to go out, or a worker that then exits would run its task twice."""
        if not self._closing:
            self._closing = True
            self._post(self._close)
        return self._closed

    def reset(self) -> None:
        self._session = None

    def tend(self, connection: Any) -> bool:
        """Keep consuming. Return whether the source is still open."""
        if self._closing:
            return not self._closed
        if (session := self._session) is None:
            session = self._session = _Session(connection.channel())
            self._queue(session.channel).declare()
            session.channel.basic_qos(0, self._prefetch, False)
        if session.tag is None:
            self._consume_if_alone(session)
        elif session.deferred_on_tag >= self._prefetch:  # a new consumer gets a new prefetch window
            session.channel.basic_cancel(session.tag)
            self._consume(session)
        while session.deferred and session.deferred[0][0] <= time():
            self._offer(session, heapq.heappop(session.deferred)[2])
        return True

    def _is_settled_copy(self, message: SerialMessage) -> bool:
        if (identity := _identity(message)) not in self._settled:
            return False
        self._settled.remove(identity)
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
            logger.warning(
                "The serial queue %r waits for another consumer, without the lock, to leave", self._queue.name
            )
        return None

    def _consume(self, session: _Session) -> None:
        session.deferred_on_tag = 0
        session.tag = session.channel.basic_consume(
            self._queue.name, callback=partial(self._receive, session), arguments=self._queue.consumer_arguments
        )

    def _message(self, session: _Session, raw: Any) -> SerialMessage:
        properties = raw.properties
        return SerialMessage(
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
            self._offer(session, message)

    def _offer(self, session: _Session, message: SerialMessage) -> None:
        session.ready.append(message)
        if self._awaited:
            self._awaited = False
            self._ring()

    def _settle(self, session: _Session, raw: Any, message: SerialMessage, outcome: str) -> None:
        if outcome == "REQUEUED":
            raw.delivery_info["redelivered"] = True
            return session.ready.appendleft(self._message(session, raw))
        identity = _identity(message)
        if all(_identity(other) != identity for other in list(session.ready)):  # else its like is no copy
            self._settled.append(identity)
        return self._post(partial(self._tell_broker, session, raw.delivery_tag, outcome))

    def _tell_broker(self, session: _Session, tag: int, outcome: str) -> None:
        if session is self._session:
            if outcome == "ACK":
                session.channel.basic_ack(tag)
            else:
                session.channel.basic_reject(tag, requeue=False)

    def _close(self) -> None:
        session, self._session = self._session, None
        try:
            if session:
                for message in filter(self._is_settled_copy, session.ready):
                    session.channel.basic_ack(message.delivery_tag)
                session.channel.close()
        finally:
            self._closed = True


def _identity(message: SerialMessage) -> tuple[Any, ...]:
    fields = fields_of(message)
    return fields.get("id"), fields.get("retries"), message.headers.get(HEADER), hash(message.body)
