"""One owned queue: it gives the gate one message, and the next only when that one's turn has ended."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any

from celery_lockable.compat.messages import LocalMessage
from celery_lockable.limits.protocol import Ending, Refusal
from celery_lockable.limits.running import Grant
from celery_lockable.store import native
from celery_lockable.store.lease import Lease
from celery_lockable.worker.dispatcher import Gate
from celery_lockable.worker.serial.transport import SerialTransport

#: Before a requeued message is tried again, so that one that keeps coming back does not spin.
_REQUEUE_PAUSE = 0.1


class Desk:
    """The loop takes messages, a pool's thread may begin one, and the ownership thread closes the desk."""

    def __init__(
        self,
        gate: Gate,
        feed: SerialTransport,
        queue: Any,
        lease: Lease,
        clock: Callable[[], int],
        on_quiet: Callable[[], None],
    ) -> None:
        self._gate, self._lease, self._clock, self._on_quiet = gate, lease, clock, on_quiet
        self._name: str = queue.name
        self._mutex = native.new_lock()
        self._message: LocalMessage | None = None
        self._taking = False
        self._fence = 0
        self.open = True
        #: The task whose body has begun.
        self.running: str | None = None
        #: Since when a message may have been waiting for this worker.
        self.waiting_since: float | None = None
        self._source = feed.open(queue, lease, self._ring)
        self.fault = self._source.fault
        self._ring()

    def close(self) -> bool:
        """Start nothing more. Return whether the queue may now pass on: that never waits for a busy loop."""
        with self._mutex:
            was_open, self.open = self.open, False
            busy, message = self._taking or self.running, self._message
        if was_open and message is not None:
            self._gate.loop.post(lambda: message.lockable_delivery.recall())
        return not busy and self._source.close()

    def begin(self, grant: Grant, task: str) -> Refusal | None:
        with self._mutex:
            if not (self.open and self._lease.valid):
                return Refusal.RECALLED
            self.running, self.waiting_since = task, None
            # A lock or a lane reads Redis's clock itself, so its fence is ahead of this worker's estimate.
            self._fence = max(self._fence + 1, self._clock(), grant.fence)
        grant.add(replace(self._lease, key=self._name), self._fence)
        return None

    def end(self, ending: Ending) -> None:
        assert self._message is not None
        if ending is Ending.DONE:
            self._message.ack()
        else:
            self._message.requeue()
        self._message = self.running = None
        if not self.open:
            self._on_quiet()
        elif ending is Ending.AGAIN:
            self._gate.loop.later(_REQUEUE_PAUSE, self._ring)
        else:
            self._ring()

    def _ring(self) -> None:
        if self._message is None:
            self.waiting_since = self.waiting_since or monotonic()
        self._gate.loop.post(self._take)

    def _take(self) -> None:
        with self._mutex:
            if self._message is not None or not self.open:
                return
            self._taking = self._lease.valid and self._gate.to_celery is not None
        if not self._taking:
            return self._gate.loop.later(_REQUEUE_PAUSE, self._ring)
        try:
            message = self._message = self._source.take()
        except Exception:
            self._gate.loop.later(1, self._ring)
            raise
        finally:
            self._taking = False
        if message is None:
            self.waiting_since = None
        else:
            message.accept = self._gate.accept
            self._gate.receive(message, self)
        return None
