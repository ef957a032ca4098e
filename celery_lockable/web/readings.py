"""Shares each reading of Redis and the broker among all open pages, so that more pages bring no more load.

A reading is taken only when a page asks for it. The longer it took, the longer it is used, so the count of 100,000
lanes is repeated less often than that of ten. A slow reading is renewed in the background while pages show the last.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Generic, TypeVar, cast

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


@dataclass
class Reading(Generic[T]):
    """One read of Redis or the broker, which runs in a thread of its own."""

    began: float
    ended: float | None = None
    outcome: Future[T] = field(default_factory=Future)

    @property
    def age(self) -> float:
        return monotonic() - self.began

    def value(self) -> T:
        """Wait for the value and return it. Raise the read's error if it failed, or NoAnswerYet if it is late."""
        if not wait([self.outcome], max(_PATIENCE - self.age, 0)).done:
            raise NoAnswerYet(f"No answer has come for {self.age:.0f} s.")
        return self.outcome.result()


@dataclass
class _Series:
    """The readings of one thing."""

    newest: Reading[Any]
    before: Reading[Any] | None


class Readings:
    """The cache of recent readings, by name."""

    def __init__(self) -> None:
        self._series: OrderedDict[Hashable, _Series] = OrderedDict()
        self._lock = threading.Lock()
        self._last_change: Hashable = None

    def get(self, name: Hashable, read: Callable[[], T], rest: float) -> Reading[T]:
        """Return a recent reading, or begin one with ``read``, without waiting for it.

        A reading is used for ``rest`` times as long as it took, before ``read`` is called again.
        """
        with self._lock:
            series = self._series.pop(name, None)
            if series is None or _overdue(series.newest, rest) > 0:
                series = _Series(_start(read), series.newest if series else None)
            self._series[name] = series
            if len(self._series) > _MOST_KEPT:
                self._series.popitem(last=False)
        newest, before = series.newest, series.before
        if newest.ended is None and before and _took(before) > _SLOW and not _met_an_outage(before):
            return before if _overdue(before, rest) < _took(before) + _GRACE else newest
        return cast(Reading[T], newest)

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


def _met_an_outage(reading: Reading[T]) -> bool:
    """Whether a reading that has ended found Redis unavailable. Redis may be back, so pages wait for the next."""
    return isinstance(reading.outcome.exception(), RedisUnavailable)


def _took(reading: Reading[T]) -> float:
    return 0 if reading.ended is None else reading.ended - reading.began


def _overdue(reading: Reading[T], rest: float) -> float:
    """Seconds since the reading should have been renewed. A failure is tried again soon, however long it took."""
    if reading.ended is None:
        return reading.age - _GIVE_UP
    lifetime = REFRESH if reading.outcome.exception() else max(REFRESH, rest * _took(reading))
    return monotonic() - reading.ended - lifetime


def _start(read: Callable[[], T]) -> Reading[T]:
    reading: Reading[T] = Reading(monotonic())

    def run() -> None:
        try:
            reading.outcome.set_result(read())
        except BaseException as error:
            reading.outcome.set_exception(error)
        reading.ended = monotonic()

    threading.Thread(target=run, name="lockable-web-reading", daemon=True).start()
    return reading
