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

import redis

from celery_lockable.store.cluster import absent_key
from celery_lockable.store.commands import Words
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import millis
from celery_lockable.store.scripts import script

logger = logging.getLogger(__name__)

_INFO = (b"INFO", b"replication")
#: The longest wait for a replica, and the time between looks for one.
_WAIT_SECONDS = _LOOK_SECONDS = 1.0
#: A replica reports to its primary every second. ``lag`` is the whole seconds since it last did.
_LIVE_REPLICA = re.compile(rb"^slave\d+:.*state=online,.*lag=[012]\b", re.MULTILINE)
#: After a wait has run out, we pause until ``lag`` would show a silent replica. One that is only far behind still
#: looks live, so each pause is twice as long as the one before.
_FIRST_PAUSE, _LONGEST_PAUSE = 3.0, 30.0


class Replica:
    """What this process knows of one primary's replicas. Any one of them is enough."""

    def __init__(self, *, is_wanted: bool) -> None:
        #: Whether each script is now followed by ``WAIT``.
        self.is_awaited = False
        self._is_wanted, self._has_been_seen, self._has_warned = is_wanted, False, False
        self._pause = _FIRST_PAUSE
        self.forget()

    def forget(self) -> None:
        """Look again with the next script, as a connection has broken and the primary may have changed."""
        self.is_awaited, self._next_look = False, 0.0 if self._is_wanted else inf

    def question(self, socket_timeout: float) -> Words | None:
        """Return the command to send behind some scripts, if one is needed. Give its answer to :meth:`hear`."""
        if self.is_awaited:
            return _wait(socket_timeout)
        return _INFO if monotonic() >= self._next_look else None

    def hear(
        self, question: Words, answer: object, key: str, timeout: float, ask: Callable[[Sequence[Words]], list[object]]
    ) -> None:
        """Return once the scripts' writes are as safe as they can be. ``ask`` sends more on their connection."""
        if question is _INFO:
            if not self._shows_a_live_replica(answer):
                self._next_look = monotonic() + _LOOK_SECONDS
                return
            # A script that is sent again after a lost reply may write nothing, and WAIT would then return at once.
            answer = ask([(b"EVAL", script("probe").text, 1, absent_key(key)), _wait(timeout)])[1]
        if isinstance(answer, Exception):
            if re.search("UNBLOCKED|with (replica|slave) instances", str(answer)):
                raise redis.ConnectionError("it stopped being the primary before a replica had the write")
            self._go_on_alone(f"Redis refuses WAIT ({describe(answer)})", _LONGEST_PAUSE)
        elif not answer:
            self._go_on_alone("Redis's replica is gone or does not answer in time", self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        elif question is _INFO:
            if self._has_warned:
                logger.info("Redis's replica is back, so calls wait for it again")
            self.is_awaited, self._has_warned = True, False
        else:
            self._pause = _FIRST_PAUSE

    def _shows_a_live_replica(self, info: object) -> bool:
        if isinstance(info, redis.exceptions.NoPermissionError):
            self._warn("This Redis user may not run INFO, so we cannot tell whether Redis has a replica")
        if not (isinstance(info, bytes) and b"role:master" in info):
            return False
        if is_live := bool(_LIVE_REPLICA.search(info)):
            self._has_been_seen = True
        elif self._has_been_seen or b"slave0:" in info:
            self._warn("Redis's replica is gone or does not answer in time")
        return is_live

    def _go_on_alone(self, cause: str, seconds: float) -> None:
        self.is_awaited, self._next_look = False, monotonic() + seconds
        self._warn(cause)

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s. Calls go on without waiting for a replica, so a failover could lose some.", cause)


def _wait(socket_timeout: float) -> Words:
    return (b"WAIT", b"1", b"%d" % millis(min(_WAIT_SECONDS, socket_timeout / 2)))
