"""One owned serial queue. It delivers one message, and the next only when that one's turn has ended."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from celery_lockable import threads
from celery_lockable.background.loop import Loop
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.limits.protocol import Limit, Start
from celery_lockable.limits.running import Grant
from celery_lockable.model.verdicts import GRANTED, Cause, Drop, Ending, Room, Verdict, Wait
from celery_lockable.serial.owners import Membership
from celery_lockable.serial.transport import QueueReader

#: The seconds before a requeued message is tried again, so that one that keeps coming back does not spin.
_REQUEUE_PAUSE = 0.1


class OwnedSerialQueue(Limit):
    """A serial queue that this worker owns. It is also the limit that lets its current message run only meanwhile.

    Three threads use it: the loop takes messages, a pool's thread may start one, and the ownership thread closes it.
    """

    # Last, so that the queue is never pinned to this worker by a call that then waits for another limit.
    arrival_order = start_order = 100

    def __init__(
        self,
        name: str,
        membership: Membership,
        loop: Loop,
        *,
        time_limit: float | None,
        open_reader: Callable[[Callable[[], None]], QueueReader],
        can_deliver: Callable[[], bool],
        deliver: Callable[[LocalMessage, Limit], Callable[[], None]],
        on_quiet: Callable[[], None],
    ) -> None:
        self._name, self._loop, self.time_limit = name, loop, time_limit
        self._lease, self._redis_clock = membership.lease, membership.clock
        self._can_deliver, self._deliver, self._on_quiet = can_deliver, deliver, on_quiet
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
        self.reader = open_reader(self._notify)
        self._notify()

    def close(self) -> bool:
        """Start nothing more, and return whether another worker may have the queue. Never wait for a busy loop."""
        with self._mutex:
            was_open, self.is_open = self.is_open, False
            busy = monotonic() < self._taking_until or self.running
        if was_open:
            self._loop.post(lambda: self._hand_back())
        return not busy and self.reader.close()

    async def reserve(self, start: Start) -> Verdict:
        """Keep the queue from passing to another worker, unless it is already being given up."""
        with self._mutex:
            # Read the clock before the lease, or a freeze in between could give a fence above the next owner's.
            self._started_at = self._redis_clock()
            if not (self.is_open and self._lease.valid):
                return Drop(Cause.NOT_OURS, "this worker no longer owns its queue")
            self.running, self.waiting_since = start.task, None
            return GRANTED

    def commit(self, grant: Grant) -> None:
        # A lock or a lane reads Redis's clock itself, so its fence is ahead of this worker's estimate of that clock.
        self._fence = max(self._fence + 1, self._started_at, grant.fence)
        grant.add(self._lease, self._fence, self._name)

    async def undo(self) -> None:
        self.running = None

    async def store_call(self, wait: Wait, room: Room) -> Wait:
        return wait  # the rest of the queue waits behind it

    def suspend_renewal(self) -> None:
        """Mark the queue as idle, as a hung worker gives up each queue in which nothing is running."""
        self.running = None

    async def release(self, ending: Ending) -> None:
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
            if may_take := self._lease.valid and self._can_deliver():
                self._taking_until = monotonic() + self._lease.seconds
        if not may_take:
            return self._loop.later(_REQUEUE_PAUSE, self._notify)
        try:
            message = self._message = self.reader.take()
        except Exception:
            self._loop.later(1, self._notify)
            raise
        finally:
            self._taking_until = 0
        if message is None:
            self.waiting_since = None
        else:
            self._hand_back = self._deliver(message, self)
