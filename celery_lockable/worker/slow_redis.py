"""Notices when a slow or silent Redis, and not the pool, is what holds the worker up."""

from __future__ import annotations

from collections.abc import Callable

from celery_lockable.background.conversations import Conversations
from celery_lockable.background.loop import Loop
from celery_lockable.compat.pool import Pool
from celery_lockable.worker.slots import PoolSlots

#: The seconds between looks while Redis is in trouble, and while it is not.
_OFTEN, _SELDOM = 0.01, 0.025
_SLOW_ROUND_TRIP = 0.005


class SlowRedisMonitor:
    """Checks Redis's speed while commands are on their way, and keeps plain tasks moving if it is slow.

    ``on_need`` makes each waiting delivery raise the prefetch. ``on_trouble`` is called at each look that finds Redis
    slow or silent.
    """

    def __init__(
        self,
        pool: Pool,
        loop: Loop,
        conversations: Conversations,
        slots: PoolSlots,
        on_need: Callable[[], None],
        on_trouble: Callable[[], None],
    ) -> None:
        self._pool, self._loop, self._conversations, self._slots = pool, loop, conversations, slots
        self._on_need, self._is_watching, self._is_troubled = on_need, False, False
        self._on_trouble = on_trouble
        self._usual_run: float | None = None
        #: While this is true, a delivery raises the prefetch as it arrives.
        self.is_needed = False

    def watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            self._loop.later(_OFTEN if self._is_troubled else _SELDOM, self._look)

    def note_run(self, seconds: float) -> None:
        self._usual_run = seconds if self._usual_run is None else 0.75 * self._usual_run + 0.25 * seconds

    def _look(self) -> None:
        self._is_watching = False
        self._is_troubled = self._conversations.is_redis_silent or self._conversations.round_trip > _SLOW_ROUND_TRIP
        if self._conversations.is_waiting:
            self.watch()
        self._slots.lend_if_needed()
        if self._is_troubled:
            self._on_trouble()
        was_needed, self.is_needed = self.is_needed, self._is_watching and self._is_held_up()
        if self.is_needed and not was_needed:
            self._on_need()

    def _is_held_up(self) -> bool:
        """Whether Redis is the bottleneck, so that the worker should fetch more messages.

        With long tasks a distant Redis is no bottleneck, and fetching more would keep them from other workers.
        """
        conversations, round_trip = self._conversations, self._conversations.round_trip
        runs_are_short = self._usual_run is not None and self._usual_run < 4 * round_trip
        is_slow = conversations.is_redis_silent or (round_trip > _SLOW_ROUND_TRIP and runs_are_short)
        return conversations.is_redis_down or (is_slow and not self._pool.is_full())
