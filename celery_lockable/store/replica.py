"""Waits until Redis's replica has a script's writes, so that a failover cannot undo what we then act on.

Redis's ``WAIT`` does that, but with no replica it uses up its whole timeout. So we send it only once ``INFO`` has shown
a live replica. Either command follows the scripts in their own round trip, as ``WAIT`` covers only its own connection.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic
from typing import NamedTuple

import redis

from celery_lockable.store.cluster import absent_key
from celery_lockable.store.commands import Words
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import millis
from celery_lockable.store.scripts import script

logger = logging.getLogger(__name__)

RoundTrip = Callable[[Sequence[Words]], list[object]]

#: The longest wait for a replica, and the time between looks for one.
WAIT_SECONDS = _LOOK_SECONDS = 1.0
#: A replica reports to its primary every second. ``lag`` is the whole seconds since it last did.
_LIVE_REPLICA = re.compile(rb"^slave\d+:.*state=online,.*lag=[012]\b", re.MULTILINE)
#: After a wait has run out, we pause until ``lag`` would show a silent replica. One that is only far behind still
#: looks live, so each pause is twice as long as the one before.
_FIRST_PAUSE, _LONGEST_PAUSE = 3.0, 30.0
#: Errors of ``WAIT`` which say that the server is no longer the primary, or is busy. The scripts are then sent again.
_INTERRUPTED = re.compile("^(UNBLOCKED|BUSY)|with (replica|slave) instances")
_SILENT = "Redis's replica is gone or does not answer in time"


class Writes(NamedTuple):
    """What some scripts may write: any one of their keys, and the seconds of the shortest lease that is at stake."""

    key: str
    lease: float = inf


class Replica:
    """What this process knows of one primary's replicas. Any one of them is enough."""

    def __init__(self, longest_wait: float) -> None:
        self._longest_wait, self._pause = longest_wait, _FIRST_PAUSE
        self.has_been_seen = self._has_warned = False
        self.forget()

    def forget(self) -> None:
        """Look again with the next script, as a connection has broken and the primary may have changed."""
        self._is_awaited, self._next_look = False, 0.0 if self._longest_wait else inf

    @property
    def has_a_question(self) -> bool:
        """Whether the next scripts must be sent through :meth:`ask`."""
        return self._is_awaited or monotonic() >= self._next_look

    def ask(self, round_trip: RoundTrip, scripts: Sequence[Words], writes: Writes, timeout: float) -> list[object]:
        """Send scripts on a connection with this ``timeout``. Return their replies once a live replica has them."""
        wait = (b"WAIT", b"1", b"%d" % millis(min(self._longest_wait, writes.lease / 2, timeout / 2)))
        was_awaited = self._is_awaited
        *replies, answer = round_trip([*scripts, wait if was_awaited else (b"INFO", b"replication")])
        if not was_awaited:
            if not self._shows_a_live_replica(answer):
                self._next_look = max(self._next_look, monotonic() + _LOOK_SECONDS)
                return replies
            # A script that is sent again after a lost reply may write nothing, and WAIT would then return at once.
            _, answer = round_trip([(b"EVAL", script("probe").text, 1, absent_key(writes.key)), wait])
        if isinstance(answer, Exception):
            if _INTERRUPTED.search(str(answer)):
                raise redis.ConnectionError(f"it could not wait for its replica: {answer}")
            self._go_on_alone(f"Redis refuses WAIT ({describe(answer)})")
        elif not answer:
            self._go_on_alone(_SILENT)
        elif was_awaited:
            self._pause = _FIRST_PAUSE
        else:
            if self._has_warned:
                logger.info("Redis's replica is back, so calls wait for it again")
            self._is_awaited, self._has_warned, self._next_look = True, False, 0.0
        return replies

    def _shows_a_live_replica(self, info: object) -> bool:
        if isinstance(info, redis.exceptions.NoPermissionError):
            self._warn("This Redis user may not run INFO, so we cannot tell whether Redis has a replica")
        if not (isinstance(info, bytes) and b"role:master" in info):
            return False
        if is_live := bool(_LIVE_REPLICA.search(info)):
            self.has_been_seen = True
        elif self.has_been_seen or b"slave0:" in info:
            self._warn(_SILENT)
        return is_live

    def _go_on_alone(self, cause: str) -> None:
        if monotonic() >= self._next_look:  # else another thread's wait has just run out too
            self._next_look, self._pause = monotonic() + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        self._is_awaited = False
        self._warn(cause)

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s. Calls go on without waiting for a replica, so a failover could lose some.", cause)
