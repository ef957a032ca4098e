"""Hearing that the roster of serial queue owners has changed. If that fails, the roster is read twice a second."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic

from celery_lockable.store import Store
from celery_lockable.store.connections import Connection, socket_of
from celery_lockable.store.failures import REDIS_ERRORS
from celery_lockable.threads import Waker


class RosterNews:
    """A subscription to the Redis channel that announces changes to the roster."""

    def __init__(self, store: Store) -> None:
        self._server, self._channel = store.server, store.keys.serial_channel
        self._connection: Connection = None
        self._next_try = 0.0

    def wait(self, waker: Waker, seconds: float) -> bool:
        """Wait up to ``seconds`` for an announcement, and return whether the roster may have changed."""
        try:
            if self._connection is None:
                if monotonic() < self._next_try:
                    return waker.wait(seconds)
                self._next_try = monotonic() + 0.5
                self._connection = self._server.connect()
                self._connection.send_command("SUBSCRIBE", self._channel, check_health=False)
                self._connection.read_response()
                return True
            news = waker.wait(seconds, socket_of(self._connection))
            while news and self._connection.can_read(0):
                self._connection.read_response()
        except REDIS_ERRORS:
            self.close()
            return True
        return news

    def close(self) -> None:
        connection, self._connection = self._connection, None
        with suppress(AttributeError, *REDIS_ERRORS):
            connection.disconnect()
