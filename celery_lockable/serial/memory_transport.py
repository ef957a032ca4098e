"""Serial queues on kombu's ``memory://`` broker, which Celery's test workers use. It lives inside one process."""

from __future__ import annotations

import itertools
from bisect import insort
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import time

from kombu import Queue
from kombu.utils import json

from celery_lockable.background.loop import Loop
from celery_lockable.compat.brokers import unacked_message
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.types import App
from celery_lockable.model.message import due_at
from celery_lockable.serial.transport import QueueReader, SerialTransport
from celery_lockable.store.lease import Lease

_POLL_SECONDS = 0.01

#: When a message is due, its number in the order of arrival, and the message.
_Taken = tuple[float, int, bytes]
#: By queue, the unsettled messages that have left the broker, sorted. The queue's next owner finds them here.
_taken: defaultdict[str, list[_Taken]] = defaultdict(list)
_arrivals = itertools.count()


class MemoryTransport(SerialTransport):
    """Opens the serial queues of the memory broker."""

    def __init__(self, app: App, loop: Loop) -> None:
        self._app, self._loop = app, loop

    def open(self, queue: Queue, lease: Lease, notify: Callable[[], None]) -> MemoryReader:
        return MemoryReader(self._app, queue, partial(self._loop.later, _POLL_SECONDS, notify))


class MemoryReader(QueueReader):
    """Reads one owned queue of the memory broker. That cannot announce a message, so an empty queue is polled."""

    def __init__(self, app: App, queue: Queue, notify_soon: Callable[[], None]) -> None:
        super().__init__(app, queue.name, notify_soon)
        self._queue, self._taken = queue(app.connection_for_read().channel()), _taken[queue.name]

    def take(self) -> LocalMessage | None:
        while not self._has_due() and (fetched := self._queue.get(no_ack=True, accept=self._accept)):
            entry = json.dumps([fetched.serializable()]).encode()
            insort(self._taken, (due_at(self._app, fetched) or 0, next(_arrivals), entry))
        if not self._has_due():
            self._notify()
            return None
        _, number, entry = first = self._taken[0]
        return unacked_message(str(number), entry, self._accept, partial(self._settle, first))

    def _has_due(self) -> bool:
        return any(due <= time() for due, _, _ in self._taken[:1])

    def _settle(self, taken: _Taken, message: LocalMessage, outcome: str) -> None:
        if outcome != "REQUEUED" and taken in self._taken:
            self._taken.remove(taken)
