"""Shares each reading of Redis and the broker among all open pages, so that more pages bring no more load.

A reading is taken only when a page asks for it. The longer it took, the longer it is used, so the count of 100,000
lanes is repeated less often than that of ten. A slow reading is renewed in the background while pages show the last.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from time import monotonic
from typing import Any, Generic, TypeVar

from celery_lockable.errors import LockableError, RedisUnavailable

T = TypeVar("T")

#: Seconds: the least time for which a reading is used. An open page refreshes this often.
REFRESH = 2.0
#: Seconds: a page does not wait for a new reading if the last one took longer than this, and is recent.
_SLOW = 0.1
#: Seconds: how long past its time a reading still counts as recent.
_GRACE = 10.0
#: Seconds from a reading's start until pages stop waiting for it.
_PATIENCE = 8.0
#: Seconds from a reading's start until another takes its place, in case it hangs on a dead connection.
_GIVE_UP = 300.0
_MOST_KEPT = 200


class NoAnswerYet(LockableError):
    """A reading has taken longer than pages wait for it. It goes on in the background."""


class Reading(Generic[T]):
    """One read of Redis or the broker, which runs in a thread of its own."""

    def __init__(self, read: Callable[[], T]) -> None:
        self.began = monotonic()
        self.ended: float | None = None
        self.outcome: Future[T] = Future()
        threading.Thread(target=self._run, args=(read,), name="lockable-web-reading", daemon=True).start()

    @property
    def age(self) -> float:
        return monotonic() - self.began

    @property
    def took(self) -> float:
        return 0 if self.ended is None else self.ended - self.began

    def value(self) -> T:
        """Wait for the value and return it. Raise the read's error if it failed, or NoAnswerYet if it is late."""
        if not wait([self.outcome], max(_PATIENCE - self.age, 0)).done:
            raise NoAnswerYet(f"No answer has come for {self.age:.0f} s.")
        return self.outcome.result()

    def if_known(self) -> T | None:
        """Return the value, or None if the read failed or is late. This is for a part that a page can do without."""
        return None if self.error() else self.value()

    def error(self) -> LockableError | None:
        try:
            self.value()
        except LockableError as error:
            return error
        return None

    def overdue(self, rest: float) -> float:
        """Return the seconds since this should have been renewed. A failure is tried again soon, even a slow one."""
        if self.ended is None:
            return self.age - _GIVE_UP
        lifetime = REFRESH if self.outcome.exception() else max(REFRESH, rest * self.took)
        return monotonic() - self.ended - lifetime

    def _run(self, read: Callable[[], T]) -> None:
        try:
            self.outcome.set_result(read())
        except BaseException as error:
            self.outcome.set_exception(error)
        self.ended = monotonic()


class Readings:
    """The cache of recent readings, by name."""

    def __init__(self) -> None:
        #: By name, the newest reading and the one before it. The name that was last asked for comes last.
        self._series: OrderedDict[Hashable, tuple[Reading[Any], Reading[Any] | None]] = OrderedDict()
        self._lock = threading.Lock()
        self._last_change: Hashable = None

    def get(self, name: Hashable, read: Callable[[], T], rest: float) -> Reading[T]:
        """Return a recent reading, or begin one with ``read``, without waiting for it.

        A reading is used for ``rest`` times as long as it took, before ``read`` is called again.
        """
        with self._lock:
            newest, before = self._series.pop(name, (None, None))
            if newest is None or newest.overdue(rest) > 0:
                newest, before = Reading(read), newest
            self._series[name] = newest, before
            if len(self._series) > _MOST_KEPT:
                self._series.popitem(last=False)
        # If the reading before found Redis unavailable, Redis may be back, so pages wait for the new one.
        was_slow = before and before.took > _SLOW and not isinstance(before.outcome.exception(), RedisUnavailable)
        if newest.ended is None and before and was_slow and before.overdue(rest) < before.took + _GRACE:
            return before
        return newest

    def forget(self) -> None:
        """Drop all readings."""
        with self._lock:
            self._series.clear()

    def forget_unless_after(self, change: Hashable) -> None:
        """Drop all readings if this change is news. After a change, no page may show what was read before it."""
        with self._lock:
            if change != self._last_change:
                self._last_change = change
                self._series.clear()
