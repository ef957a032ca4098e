"""Limits guarded deliveries' share of the pool, so that waiting for Redis keeps no plain task out of it.

A delivery reserves its limits with a pool slot in hand, as its body must start the moment that they are granted. So
only a few deliveries at a time may queue for a slot, and under prefork they lend their slots out while Redis is slow.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from celery_lockable.background.conversations import Conversations
from celery_lockable.background.loop import Loop
from celery_lockable.compat.pool import Pool

#: A plain task may be kept waiting for a round trip of up to this many seconds.
_SHORT_ROUND_TRIP = 0.008
#: Redis counts as slow if a round trip takes longer than this.
_SLOW_ROUND_TRIP = 0.005
#: The seconds between looks while Redis is slow, and while it is not.
_OFTEN, _SELDOM = 0.01, 0.025


class PoolSlots:
    """Tracks the deliveries that wait for a pool slot, or hold one while they reserve. Use it from the loop."""

    def __init__(self, pool: Pool, loop: Loop, conversations: Conversations) -> None:
        self.pool, self.loop, self.conversations = pool, loop, conversations
        #: The deliveries that may not queue for a slot yet, each with the action that makes it queue.
        self._outside: dict[Hashable, Callable[[], None]] = {}
        #: The deliveries that queue for a slot or are reserving.
        self._inside: set[Hashable] = set()
        #: The deliveries with a prefork slot in hand, and whether each is willing to lend it.
        self._holding: dict[Hashable, bool] = {}

    def __contains__(self, delivery: Hashable) -> bool:
        return delivery in self._inside or delivery in self._outside

    def ask(self, delivery: Hashable, queue: Callable[[], None], *, is_started: bool) -> None:
        """Call ``queue`` when there is room for the delivery to queue for a slot.

        A call that the scheduler has started queues at once, as the others may be waiting for its pool slot.
        """
        self._outside[delivery] = queue
        self._admit(delivery) if is_started else self._let_in()

    def hold(self, delivery: Hashable, *, will_lend: bool) -> None:
        self._holding[delivery] = will_lend

    def use(self, delivery: Hashable) -> bool:
        """Claim a slot for a delivery whose limits are granted: its own, a free one or a lender's. False if none."""
        if self._holding.pop(delivery, None) is not None or self.pool.take_free_slot():
            return True
        lender = next((other for other, will_lend in self._holding.items() if will_lend), None)
        return self._holding.pop(lender, None) is not None

    def leave(self, delivery: Hashable) -> None:
        """Forget a delivery that has started or no longer wants to, and give back any slot that it still holds."""
        self._outside.pop(delivery, None)
        self._inside.discard(delivery)
        # Neither is done at once, as that would run the next request inside this one.
        if self._holding.pop(delivery, None) is not None:
            self.loop.post(self.pool.give_slot_back)
        if self._outside:
            self.loop.post(self._let_in)

    def lend_if_needed(self) -> None:
        """While Redis is slow, give the slots that deliveries hold to waiting plain tasks.

        A delivery that has already missed a start this way keeps its slot unless Redis is silent, so it cannot starve.
        """
        while self._holding and self.pool.keeps_a_plain_task_waiting():
            is_silent = self.conversations.is_redis_silent
            if not is_silent and self.conversations.round_trip < _SHORT_ROUND_TRIP:
                return
            lender = next((other for other, will_lend in self._holding.items() if will_lend or is_silent), None)
            if self._holding.pop(lender, None) is None:
                return
            self.pool.give_slot_back()

    def _let_in(self) -> None:
        """Let more deliveries queue. Outside prefork no slot can be lent, so one thread is left for plain tasks."""
        room = self.pool.size if self.pool.has_slots else max(self.pool.size - 1, 1)
        while self._outside and len(self._inside) < room:
            self._admit(next(iter(self._outside)))

    def _admit(self, delivery: Hashable) -> None:
        self._inside.add(delivery)
        self._outside.pop(delivery)()


class SlowRedisMonitor:
    """Notices when a slow or silent Redis, and not the pool, holds the worker up, and keeps plain tasks moving.

    ``on_held_up`` makes each guarded message that waits raise the prefetch. ``on_slow`` is called at each look that
    finds Redis slow or silent.
    """

    def __init__(self, slots: PoolSlots, on_held_up: Callable[[], None], on_slow: Callable[[], None]) -> None:
        self._slots, self._on_held_up, self._on_slow = slots, on_held_up, on_slow
        self._is_watching = self._is_slow = False
        self._usual_run: float | None = None
        #: While this is true, a guarded message raises the prefetch as it arrives, and plain requests pass it.
        self.is_held_up = False

    def watch(self) -> None:
        """From any thread: look at Redis soon, and again for as long as anything waits for it."""
        if not self._is_watching:
            self._is_watching = True
            self._slots.loop.later(_OFTEN if self._is_slow else _SELDOM, self._look)

    def note_run(self, seconds: float) -> None:
        self._usual_run = seconds if self._usual_run is None else 0.75 * self._usual_run + 0.25 * seconds

    def _look(self) -> None:
        conversations, self._is_watching = self._slots.conversations, False
        is_silent, round_trip = conversations.is_redis_silent, conversations.round_trip
        self._is_slow = is_silent or round_trip > _SLOW_ROUND_TRIP
        if is_waiting := conversations.is_waiting:
            self.watch()
        self._slots.lend_if_needed()
        if self._is_slow:
            self._on_slow()
        # With long tasks a distant Redis is no bottleneck, and fetching more would keep them from other workers.
        runs_are_short = self._usual_run is not None and self._usual_run < 4 * round_trip
        is_bottleneck = self._is_slow and (is_silent or runs_are_short) and not self._slots.pool.is_full()
        was_held_up, self.is_held_up = self.is_held_up, is_waiting and (conversations.is_redis_down or is_bottleneck)
        if self.is_held_up and not was_held_up:
            self._on_held_up()
