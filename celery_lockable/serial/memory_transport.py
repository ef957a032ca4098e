"""Serial queues on kombu's ``memory://`` broker, which Celery's test workers use. It lives inside one process."""

from __future__ import annotations

import itertools
from bisect import insort
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import sleep, time

from kombu import Queue
from kombu.serialization import prepare_accept_content
from kombu.utils import json

from celery_lockable import threads
from celery_lockable.compat.brokers import unacked_message
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.types import App
from celery_lockable.model.message import due_at
from celery_lockable.serial.transport import Fault
from celery_lockable.store.lease import Lease

_POLL_SECONDS = 0.01

#: When a message is due, its number in the order of arrival, and the message.
_Taken = tuple[float, int, bytes]
#: By queue, the unsettled messages that have left the broker, sorted. The queue's next owner finds them here.
_taken: defaultdict[str, list[_Taken]] = defaultdict(list)
_arrivals = itertools.count()


class MemoryTransport:
    """The ``SerialTransport`` for the memory broker."""

    def __init__(self, app: App) -> None:
        self._app = app

    def check(self, queue: Queue) -> None:
        """Any queue will do."""

    def open(self, queue: Queue, lease: Lease, notify: Callable[[], None]) -> MemoryReader:
        return MemoryReader(self._app, queue, notify)

    def stop(self) -> None:
        """Each reader's thread ends when that reader is closed."""


class MemoryReader:
    """Reads one owned queue of the memory broker."""

    def __init__(self, app: App, queue: Queue, notify: Callable[[], None]) -> None:
        self._app, self._notify, self._taken = app, notify, _taken[queue.name]
        self._queue = queue(app.connection_for_read().channel())
        self._accept = prepare_accept_content(app.conf.accept_content)
        self._is_awaited = self._is_closed = False
        self.fault = Fault(queue.name)
        threads.start(threads.Role.SERIAL_READER, self._poll)

    def take(self) -> LocalMessage | None:
        while not self._has_due() and (fetched := self._queue.get(no_ack=True, accept=self._accept)):
            entry = json.dumps([fetched.serializable()]).encode()
            insort(self._taken, (due_at(self._app, fetched) or 0, next(_arrivals), entry))
        if not self._has_due():
            self._is_awaited = True
            return None
        _, number, entry = first = self._taken[0]
        return unacked_message(str(number), entry, self._accept, partial(self._settle, first))

    def close(self) -> bool:
        self._is_closed = True
        return True

    def _has_due(self) -> bool:
        return any(due <= time() for due, _, _ in self._taken[:1])

    def _settle(self, taken: _Taken, message: LocalMessage, outcome: str) -> None:
        if outcome != "REQUEUED" and taken in self._taken:
            self._taken.remove(taken)

    def _poll(self) -> None:
        """Call ``notify`` when an awaited message may be ready. This broker cannot announce one."""
        while not self._is_closed:
            sleep(_POLL_SECONDS)
            if self._is_awaited and (self._has_due() or self._queue.queue_declare().message_count):
                self._is_awaited = False
                self._notify()
