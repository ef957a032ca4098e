"""A message's turn in a serial queue. The worker's lease on the queue is kept by ``serial.ownership``."""

from __future__ import annotations

from typing import Protocol

from celery_lockable.limits.protocol import Limit, Start
from celery_lockable.limits.running import Grant
from celery_lockable.model.verdicts import GRANTED, Cause, Drop, Ending, Room, Verdict, Wait
from celery_lockable.store.lease import Lease


class OwnedQueue(Protocol):
    """What ``SerialTurn`` needs of a serial queue that this worker owns. See ``serial.owned_queue``."""

    name: str
    lease: Lease

    def mark_running(self, task: str) -> bool:
        """Keep the queue from passing to another worker. Return False if it is already being given up."""

    def mark_stopped(self) -> None: ...

    def next_fence(self, at_least: int) -> int: ...

    def end_turn(self, ending: Ending) -> None: ...


class SerialTurn(Limit):
    """The limit that lets a message run only while this worker owns its serial queue.

    It needs no ``line``, as the queue delivers one message at a time.
    """

    # Last, so that the queue is never pinned to this worker by a call that then waits for another limit.
    arrival_order = start_order = 100

    def __init__(self, queue: OwnedQueue, time_limit: float | None) -> None:
        self._queue, self.time_limit = queue, time_limit

    async def reserve(self, start: Start) -> Verdict:
        if self._queue.mark_running(start.task):
            return GRANTED
        return Drop(Cause.NOT_OURS, "this worker no longer owns its queue")

    def commit(self, grant: Grant) -> None:
        # A lock or a lane reads Redis's clock itself, so its fence is ahead of this worker's estimate of that clock.
        grant.add(self._queue.lease, self._queue.next_fence(grant.fence), self._queue.name)

    async def undo(self) -> None:
        self._queue.mark_stopped()

    async def park(self, wait: Wait, room: Room) -> Wait:
        return wait  # the rest of the queue waits behind it

    async def release(self, ending: Ending) -> None:
        self._queue.end_turn(ending)

    def suspend_renewal(self) -> None:
        """Mark the queue as idle, as a hung worker gives up each queue in which nothing is running."""
        self._queue.mark_stopped()
