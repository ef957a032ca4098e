"""The commands with which a thread waits for a rate limit. See ``rates.lua``."""

from __future__ import annotations

import math
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Command, Reply, ignore
from celery_lockable.store.lease import millis


def interval_of(per_second: float) -> float:
    """The microseconds that one unit takes, rounded up, and with no more digits than Lua's JSON keeps."""
    return float(f"{math.ceil(round(1e9 / per_second, 3)) / 1000:.14g}")


def need_of_rate(name: str, per_second: float, burst: int) -> dict[str, object]:
    """Describe a rate as the scheduler's scripts read it."""
    return {"name": f"rate:{name}", "interval": interval_of(per_second), "burst": burst}


class NotYet(NamedTuple):
    """The answer to a thread that may not start yet: how long it must wait."""

    seconds: float
    since: int  #: the thread's arrival. Pass it when asking again, to keep the place in line.


class RateLine:
    """The commands for one rate limit's line of waiting threads."""

    def __init__(self, store: Store, name: str, per_second: float, burst: int) -> None:
        self.store, self._keys = store, store.keys.rate(name)
        self._interval, self._burst = interval_of(per_second), burst

    def take(self, name: str, since: int, patience: float) -> Command[NotYet | int]:
        """Count a start, and return Redis's time in ms. Or stand in line, and promise to ask within ``patience``.

        With a ``patience`` of 0, do not stand in line. ``name`` is a token, a space and the start's cost.
        A lost reply can make it count two starts, which only leaves one unused.
        """
        arguments = (name, since, self._interval, self._burst, millis(patience) if patience else 0)
        return Command("rate/take", self._keys, arguments, _time_or_wait)

    def leave(self, name: str) -> Command[None]:
        return Command("rate/leave", self._keys, (name,), ignore)


def _time_or_wait(reply: Reply) -> NotYet | int:
    return NotYet(reply[0] / 1e6, reply[1]) if isinstance(reply, list) else int(reply)
