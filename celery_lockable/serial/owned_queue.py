"""One owned serial queue. It delivers one message, and the next only when that one's turn has ended."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from celery_lockable import threads
from celery_lockable.background.loop import Loop
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.model.verdicts import Ending
from celery_lockable.serial.transport import QueueReader
from celery_lockable.store.lease import Lease

#: The seconds before a requeued message is tried again, so that one that keeps coming back does not spin.
_REQUEUE_PAUSE = 0.1


class OwnedSerialQueue:
    """A serial queue that this worker owns.

    Three threads use it: the loop takes messages, a pool's thread may start one, and the ownership thread closes it.
    """

    def __init__(
        self,
        name: str,
        lease: Lease,
        loop: Loop,
        *,
        open_reader: Callable[[Callable[[], None]], QueueReader],
        can_deliver: Callable[[], bool],
        deliver: Callable[[LocalMessage, OwnedSerialQueue], Callable[[], None]],
        redis_clock: Callable[[], int],
        on_quiet: Callable[[], None],
    ) -> None:
        self.name, self.lease, self._loop = name, lease, loop
        self._can_deliver, self._deliver = can_deliver, deliver
        self._redis_clock, self._on_quiet = redis_clock, on_quiet
        self._mutex = threads.new_lock()
        self._message: LocalMessage | None = None
        self._hand_back: Callable[[], None] = lambda: None
        self._fence, self._started_at = 0, 0
        #: A fetch keeps the queue from changing owner, but only until this time, as the fetch may hang.
        self._taking_until = 0.0
        self.is_open = True
        #: The task whose body has begun.
        self.running: str | None = None
        #: Since when a message may have been waiting for this worker.
        self.waiting_since: float | None = None
        self._reader = open_reader(self._notify)
        self.fault = self._reader.fault
        self._notify()

    def close(self) -> bool:
        """Start nothing more, and return whether another worker may have the queue. Never wait for a busy loop."""
        with self._mutex:
            was_open, self.is_open = self.is_open, False
            busy = monotonic() < self._taking_until or self.running
        if was_open:
            self._loop.post(lambda: self._hand_back())
        return not busy and self._reader.close()

    def mark_running(self, task: str) -> bool:
        with self._mutex:
            # Read the clock before the lease, or a freeze in between could give a fence above the next owner's.
            self._started_at = self._redis_clock()
            if may_start := self.is_open and self.lease.valid:
                self.running, self.waiting_since = task, None
            return may_start

    def mark_stopped(self) -> None:
        self.running = None

    def next_fence(self, at_least: int) -> int:
        self._fence = max(self._fence + 1, self._started_at, at_least)
        return self._fence

    def end_turn(self, ending: Ending) -> None:
        """Acknowledge or requeue the current message, and go on to the next.

        Celery or the delivery has already settled the message, unless it is handed back. Settling twice does no harm.
        """
        assert self._message is not None
        if ending is Ending.DONE:
            self._message.ack()
        else:
            self._message.requeue()
        self._message = self.running = None
        if not self.is_open:
            self._on_quiet()
        elif ending is Ending.AGAIN:
            self._loop.later(_REQUEUE_PAUSE, self._notify)
        else:
            self._notify()

    def _notify(self) -> None:
        """Ask the loop to take a message, as there may be one."""
        if self._message is None:
            self.waiting_since = self.waiting_since or monotonic()
        self._loop.post(self._take)

    def _take(self) -> None:
        with self._mutex:
            if self._message is not None or not self.is_open:
                return
            if may_take := self.lease.valid and self._can_deliver():
                self._taking_until = monotonic() + self.lease.seconds
        if not may_take:
            return self._loop.later(_REQUEUE_PAUSE, self._notify)
        try:
            message = self._message = self._reader.take()
        except Exception:
            self._loop.later(1, self._notify)
            raise
        finally:
            self._taking_until = 0
        if message is None:
            self.waiting_since = None
        else:
            self._hand_back = self._deliver(message, self)
