"""The commands with which a thread waits for a rate limit. See ``rates.lua``."""

from __future__ import annotations

import math
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Command, ignore
from celery_lockable.store.lease import millis


def interval_of(per_second: float) -> int:
    """The microseconds between two starts."""
    return math.ceil(round(1e6 / per_second, 3))


class NotYet(NamedTuple):
    """The answer to a thread that may not start yet: how long it must wait."""

    seconds: float
    since: int  #: the thread's arrival. Pass it when asking again, to keep the place in line.


class RateLine:
    """The commands for one rate limit's line of waiting threads."""

    def __init__(self, store: Store, name: str, per_second: float, burst: int) -> None:
        self.store, self._keys, self._interval, self._burst = (
            store,
            store.keys.rate(name),
            interval_of(per_second),
            burst,
        )

    def take(self, name: str, since: int, patience: float) -> Command[NotYet | None]:
        """Count a start, or stand in line and promise to ask again within ``patience``. With 0, do not stand in line.

        A lost reply can make it count two starts, which only leaves one unused.
        """
        arguments = (name, since, self._interval, self._burst, millis(patience) if patience else 0)
        return Command("rate/take", self._keys, arguments, lambda it: it and NotYet(it[0] / 1e6, it[1]))

    def leave(self, name: str) -> Command[None]:
        return Command("rate/leave", self._keys, (name,), ignore)
