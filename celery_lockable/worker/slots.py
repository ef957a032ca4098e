"""Guarded deliveries' share of the pool. Waiting for Redis must not keep a plain task out of it.

A delivery reserves its limits with a pool slot in hand, as its body must start the moment that they are granted. So
only a few deliveries at a time may queue for a slot, and under prefork they lend their slots out while Redis is slow.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from celery_lockable.compat.pool import Pool
from celery_lockable.worker.conversations import Conversations
from celery_lockable.worker.loop import Loop

#: A plain task may be kept waiting for a round trip of up to this many seconds.
_SHORT_ROUND_TRIP = 0.008


class PoolSlots:
    """Use it from the loop."""

    def __init__(self, pool: Pool, loop: Loop, conversations: Conversations) -> None:
        self._pool, self._loop, self._conversations = pool, loop, conversations
        #: Those that may not queue for a slot yet, each with the step that makes it queue.
        self._outside: dict[Hashable, Callable[[], None]] = {}
        #: Those that queue for a slot or are reserving, and those of them that still queue.
        self._inside: set[Hashable] = set()
        self._queuing: set[Hashable] = set()
        #: Those with a prefork slot in hand, and whether each is willing to lend it.
        self._holding: dict[Hashable, bool] = {}

    def __contains__(self, delivery: Hashable) -> bool:
        return delivery in self._inside or delivery in self._outside

    def ask(self, delivery: Hashable, queue: Callable[[], None], *, is_started: bool) -> None:
        """A call that the scheduler has started goes in at once, as those inside may be waiting for its pool slot."""
        self._outside[delivery] = queue
        self._admit(delivery) if is_started else self._let_in()

    def hold(self, delivery: Hashable, *, will_lend: bool) -> None:
        self._queuing.discard(delivery)
        self._holding[delivery] = will_lend

    def use(self, delivery: Hashable) -> bool:
        """Its limits are granted. Return whether it has a slot, or can have one at once if it lent its own."""
        if self._holding.pop(delivery, None) is not None or self._pool.take_free_slot():
            return True
        lender = next((other for other, will_lend in self._holding.items() if will_lend), None)
        return self._holding.pop(lender, None) is not None

    def leave(self, delivery: Hashable) -> None:
        """It has started, or no longer wants to."""
        self._outside.pop(delivery, None)
        self._inside.discard(delivery)
        self._queuing.discard(delivery)
        # Neither is done at once, as that would run the next request inside this one.
        if self._holding.pop(delivery, None) is not None:
            self._loop.post(self._pool.give_slot_back)
        if self._outside:
            self._loop.post(self._let_in)

    def lend_if_needed(self) -> None:
        """A delivery that once lost its start by lending keeps its slot while Redis answers, so it cannot starve."""
        while self._holding and self._pool.count_queuing() > len(self._queuing):
            is_silent = self._conversations.is_redis_silent
            if not is_silent and self._conversations.round_trip < _SHORT_ROUND_TRIP:
                return
            lender = next((other for other, will_lend in self._holding.items() if will_lend or is_silent), None)
            if self._holding.pop(lender, None) is None:
                return
            self._pool.give_slot_back()

    def _let_in(self) -> None:
        """In the other pools a thread waits for Redis and cannot be lent, so one thread is left for plain tasks."""
        room = self._pool.size if self._pool.has_slots else max(self._pool.size - 1, 1)
        while self._outside and len(self._inside) < room:
            self._admit(next(iter(self._outside)))

    def _admit(self, delivery: Hashable) -> None:
        self._inside.add(delivery)
        self._queuing.add(delivery)
        self._outside.pop(delivery)()
