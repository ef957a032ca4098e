"""One serial queue on RabbitMQ. Only the transport's thread talks to the broker, in :meth:`AmqpReader.poll`.

A quorum queue counts each time that a message comes back to it, and drops the message at its delivery limit. It also
puts a returned message behind those that were returned earlier. So the owner fetches one message at a time from such
a queue, and moves a message to Redis when handing it back once more could lose it or its place.
"""

from __future__ import annotations

import heapq
import itertools
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic, time

import amqp
from amqp.exceptions import IrrecoverableConnectionError
from kombu import Queue

from celery_lockable import runtime
from celery_lockable.compat.brokers import catch_channel_error
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.model.header import HEADER
from celery_lockable.model.message import due_at, fields_of
from celery_lockable.serial.saved import AmqpMessage, SavedMessages
from celery_lockable.serial.transport import QueueReader
from celery_lockable.store.lease import Lease

logger = logging.getLogger(__name__)

_PREFETCH = 8
_WARN_AFTER = 30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10
#: RabbitMQ 4's default.
_DELIVERY_LIMIT = 20


class _Session:
    """One channel and its unacknowledged messages. All of this state is void once the channel is gone."""

    def __init__(self, channel: amqp.Channel) -> None:
        self.channel = channel
        catch_channel_error(channel, self._on_close)
        #: Why the broker closed the channel or cancelled its consumer.
        self.error: str | None = None
        self.ready: deque[LocalMessage] = deque()
        self.deferred: list[tuple[float, int, LocalMessage]] = []
        self.settling: deque[tuple[AmqpMessage, LocalMessage, str]] = deque()
        #: The messages that have come back before, in order. They are moved to Redis if the queue changes hands.
        self.to_save: list[AmqpMessage] = []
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


class AmqpReader(QueueReader):
    """Reads one owned queue on RabbitMQ.

    ``unconfirmed`` names the messages settled here whose acknowledgements the broker may not have.
    """

    def __init__(
        self,
        app: App,
        queue: Queue,
        lease: Lease,
        notify: Callable[[], None],
        wake_transport: Callable[[], None],
        unconfirmed: deque[object],
    ) -> None:
        super().__init__(app, queue.name, notify)
        self._queue, self._lease, self._saved = queue, lease, SavedMessages(runtime.store_for(app), queue.name)
        self._wake_transport, self._unconfirmed = wake_transport, unconfirmed
        arguments = queue.queue_arguments or {}
        one_at_a_time = queue.max_priority or "x-max-priority" in arguments or arguments.get("x-queue-type") == "quorum"
        self._prefetch = 1 if one_at_a_time else _PREFETCH
        limit = arguments.get("x-delivery-limit")
        self._most_returns = max((limit if isinstance(limit, int) and limit >= 0 else _DELIVERY_LIMIT) // 2, 1)
        self._session: _Session | None = None
        self._arrivals = itertools.count()
        self._pause, self._paused_until = _FIRST_PAUSE, 0.0
        self._awaited = self._closing = self.closed = False

    def take(self) -> LocalMessage | None:
        """Return the next due message, but only once the broker has the last message's acknowledgement.

        Otherwise a crash could repeat the earlier task after the later one.
        """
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
            self._wake_transport()
        return self.closed

    def reset(self) -> None:
        """Forget the channel, which is gone, and the messages that came through it."""
        self._session, self.closed = None, self._closing

    def poll(self, connection: amqp.Connection) -> None:
        """Do this queue's pending work with the broker. Raise only if the whole connection has failed."""
        try:
            if self._closing:
                self._close()
            elif monotonic() >= self._paused_until and not (self._session and self._session.error):
                self._advance(connection)
        except LockableError as error:
            logger.debug("The saved messages of the serial queue %r must wait. %s", self._name, error)
            self._paused_until = monotonic() + _FIRST_PAUSE
        except IrrecoverableConnectionError as error:  # the broker answers some requests by closing the connection
            self._back_off(f"The broker closed the connection: {error}")
            raise
        except Exception:
            if not (self._session and self._session.error):
                raise
        if (session := self._session) and session.error:
            self._back_off(session.error)
            self.reset()
            session.channel.close()

    def _back_off(self, reason: str) -> None:
        self._set_fault(reason)
        if self._session and monotonic() > self._session.opened + _LONGEST_PAUSE:
            self._pause = _FIRST_PAUSE
        self._paused_until = monotonic() + self._pause
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)

    def _advance(self, connection: amqp.Connection) -> None:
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
        self._notify_if_awaited(session)
        self._save(session, least_returns=self._most_returns)

    def _notify_if_awaited(self, session: _Session) -> None:
        if self._awaited and session.ready and not session.settling:
            self._awaited = False
            self._notify()

    def _confirm(self, session: _Session) -> None:
        """Pass each acknowledgement or rejection to the broker, or to Redis for a message that was saved there."""
        while session.settling:
            held, message, outcome = session.settling[0]
            if held.entry:
                self._saved.remove(held.entry)
                if outcome != "ACK":
                    task_id = fields_of(message).get("id")
                    logger.warning(
                        "Task %r was rejected, and cannot be dead-lettered as it was saved in Redis", task_id
                    )
            else:
                if outcome == "ACK":
                    session.channel.basic_ack(held.tag)
                else:
                    session.channel.basic_reject(held.tag, requeue=False)
                session.channel.basic_qos(0, self._prefetch, False)  # its reply confirms the ack or reject
            if held in session.to_save:
                session.to_save.remove(held)
            with suppress(ValueError):
                self._unconfirmed.remove(_identity(message))
            session.settling.popleft()

    def _save(self, session: _Session, least_returns: int) -> None:
        """Move to Redis the messages that have come back so often. Each is acknowledged only once Redis has it."""
        for held in [held for held in session.to_save if held.returns >= least_returns]:
            if not self._saved.add(held, self._lease):
                return
            session.to_save.remove(held)
            session.channel.basic_ack(held.tag)

    def _is_settled_copy(self, message: LocalMessage) -> bool:
        """Whether the broker has redelivered a message that was already settled here."""
        if not self._unconfirmed or (identity := _identity(message)) not in self._unconfirmed:
            return False
        self._unconfirmed.remove(identity)
        return bool(message.delivery_info.get("redelivered"))

    def _consume_if_alone(self, session: _Session) -> None:
        """Start consuming once no other consumer is left, as the last owner may still hold the first messages."""
        now = monotonic()
        if now < session.next_try:
            return
        saved = self._saved.read() if self._is_alone(session) else None
        if saved is not None and self._is_alone(session):  # again, as Redis may have kept this thread waiting
            for held in saved:
                message = self._message(session, held)
                session.saved.append(_identity(message))
                self._line_up(session, message)
            self._consume(session)
            return self._set_fault(None)
        session.next_try = now + min((now - session.opened) / 10, 1)
        if now > session.opened + _WARN_AFTER and not session.warned:
            session.warned = True
            logger.warning("The serial queue %r waits for a consumer without the lock to leave", self._name)

    def _is_alone(self, session: _Session) -> bool:
        """Whether the queue has no consumer, and this worker's lease is still valid.

        A worker whose lease has run out must not fetch, or it would keep the next messages from the new owner.
        """
        return not session.channel.queue_declare(self._name, passive=True).consumer_count and self._lease.valid

    def _consume(self, session: _Session) -> None:
        session.deferred_on_tag = 0
        session.tag = session.channel.basic_consume(
            self._name,
            callback=partial(self._receive, session),
            on_cancel=session.on_cancel,
            arguments=self._queue.consumer_arguments,
        )

    def _message(self, session: _Session, held: AmqpMessage) -> LocalMessage:
        properties = held.properties
        return LocalMessage(
            partial(self._settle, session, held),
            body=held.body,
            delivery_tag=held.tag,
            content_type=properties.get("content_type"),
            content_encoding=properties.get("content_encoding"),
            headers=properties.get("application_headers"),
            properties=properties,
            delivery_info=held.delivery_info,
            accept=self._accept,
        )

    def _receive(self, session: _Session, raw: amqp.Message) -> None:
        held = AmqpMessage(raw.body, raw.properties, raw.delivery_info)
        message = self._message(session, held)
        if held.returns and (identity := _identity(message)) in session.saved:
            session.saved.remove(identity)
            session.channel.basic_ack(held.tag)
            return
        if not (is_ready := self._line_up(session, message)):
            session.deferred_on_tag += 1
        if held.returns >= (1 if is_ready else self._most_returns):  # a deferred one has no place to lose
            session.to_save.append(held)
        self._notify_if_awaited(session)

    def _line_up(self, session: _Session, message: LocalMessage) -> bool:
        """Add the message to ``ready``, or to ``deferred`` until it is due. Return whether it is ready."""
        if due := due_at(self._app, message):
            heapq.heappush(session.deferred, (due, next(self._arrivals), message))
        else:
            session.ready.append(message)
        return not due

    def _settle(self, session: _Session, held: AmqpMessage, message: LocalMessage, outcome: str) -> None:
        if outcome == "REQUEUED":
            held.delivery_info["redelivered"] = True
            session.ready.appendleft(self._message(session, held))
        else:
            self._unconfirmed.append(_identity(message))
            session.settling.append((held, message, outcome))
            self._wake_transport()

    def _close(self) -> None:
        if session := self._session:
            if session.to_save:  # or each acknowledgement would fetch another message
                session.channel.basic_cancel(session.tag)
            with suppress(LockableError):  # the next owner must not have to wait for this worker's Redis
                self._confirm(session)
                for message in filter(self._is_settled_copy, list(session.ready)):
                    message.ack()
                self._confirm(session)
                self._save(session, least_returns=0)
            session.channel.close()
        self.reset()


def _identity(message: LocalMessage) -> tuple[object, ...]:
    fields = fields_of(message)
    return fields.get("id"), fields.get("retries"), message.headers.get(HEADER), hash(message.body)
