"""Calls functions at set times, in one thread of its own. It goes on while the worker's loop hangs or is busy."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from time import monotonic

from celery_lockable import threads
from celery_lockable.threads import Role

_Timer = tuple[float, int, Callable[[], object]]


class Clock:
    """Our own timers. Celery's will not do: a reconnect clears them, and not all can be set from a thread."""

    def __init__(self) -> None:
        self._new: deque[_Timer] = deque()
        self._timers: list[_Timer] = []
        self._order, self._alarm = itertools.count(), threads.Alarm()
        self._thread, self._is_stopped = threads.OnFirstNeed(Role.CLOCK, self._run), False

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        """Call ``function`` after ``seconds``. Any thread may ask. The function must not block, or others run late."""
        self._new.append((monotonic() + seconds, next(self._order), function))
        self._thread.ensure()
        self._alarm.ring()

    def stop(self) -> None:
        self._is_stopped = True
        self._alarm.ring()

    def _run(self) -> None:
        timers = self._timers
        while not self._is_stopped:
            while self._new:
                heapq.heappush(timers, self._new.popleft())
            while timers and timers[0][0] <= monotonic():
                heapq.heappop(timers)[2]()
            self._alarm.wait(timers[0][0] - monotonic() if timers else 60)
