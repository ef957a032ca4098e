"""Learning that an empty Redis list has a message, without taking it and without polling.

Redis tells a client that uses ``CLIENT TRACKING`` when a key that it has read changes, so one ``EXISTS`` on one
connection watches every idle queue.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, time

import redis
from redis.exceptions import NoPermissionError

from celery_lockable import threads
from celery_lockable.errors import LockableError
from celery_lockable.store.connections import Connection, socket_of
from celery_lockable.store.failures import REDIS_ERRORS, describe
from celery_lockable.store.server import Server
from celery_lockable.threads import Waker

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


@dataclass(eq=False)
class Watch:
    """One idle queue: its Redis keys, whom to notify, and when to do so even if no message has come."""

    lists: list[str]
    taken: str
    notify: Callable[[], None]
    due: float | None = None
    only_when_due: bool = False


def _read_count(connection: Connection) -> int:
    """Read the reply to an EXISTS, skipping tracking notices. With hiredis, redis-py 5 returns those as replies."""
    while not isinstance(reply := connection.read_response(), int):
        pass
    return reply


class QueueWatcher:
    """A thread that watches idle queues for messages. It also calls ``periodic_callback`` every ``period`` seconds."""

    def __init__(self, server: Server, period: float, periodic_callback: Callable[[], None]) -> None:
        self._server, self._period, self._periodic_callback = server, period, periodic_callback
        self._watches: set[Watch] = set()
        self._waker = Waker()
        self._connection: Connection = None
        self._tracking, self._stopped = True, False
        self._thread = threads.OnFirstNeed(threads.Role.SERIAL_READER, self._run)
        self._refused = False

    def start(self) -> None:
        self._thread.ensure()

    def stop(self) -> None:
        self._stopped = True
        self._waker.wake()

    def watch(self, watch: Watch, due: float | None, *, only_then: bool = False) -> None:
        """Notify once: at the Unix time ``due`` or, unless ``only_then``, as soon as a watched list has a message."""
        watch.due, watch.only_when_due = due, only_then
        self._watches.add(watch)
        self._waker.wake()

    def unwatch(self, watch: Watch) -> None:
        self._watches.discard(watch)

    def _run(self) -> None:
        next_call = monotonic() + self._period
        while not self._stopped:
            try:
                if is_due := monotonic() >= next_call:
                    next_call = monotonic() + self._period
                    self._periodic_callback()
                if not self._look(thorough=is_due):
                    self._wait(next_call - monotonic())
            except Exception as error:
                if not isinstance(error, (LockableError, *REDIS_ERRORS)):
                    logger.exception("The watcher of serial queues met an unexpected error and carries on")
                elif isinstance(error, NoPermissionError):
                    self._notify_blindly(error)
                self._disconnect()
                self._waker.wait(0.2)
        self._disconnect()

    def _notify_blindly(self, refusal: Exception) -> None:
        """Notify every queue, as the broker refuses EXISTS. A reader that is refused too reports its own fault."""
        if not self._refused:
            self._refused = True
            logger.warning("The broker refused EXISTS, so idle serial queues are polled: %s", describe(refusal))
        threads.sleep(_POLL_SECONDS)  # each queue's next watch would cut a wait short
        for watch in list(self._watches):
            self.unwatch(watch)
            watch.notify()

    def _look(self, *, thorough: bool) -> bool:
        """Notify each queue that has work, and return whether to look again at once.

        With ``thorough``, also check each queue's ``taken`` set, where an owner that froze can leave a message.
        """
        watches = list(self._watches)
        ready = [watch for watch in watches if watch.due is not None and watch.due <= time()]
        keys = {w: [*w.lists, w.taken] if thorough else w.lists for w in watches if not w.only_when_due}
        # A notice that arrives among replies is lost. That is harmless only before this one command's reply.
        if not ready and keys and self._ask([key for group in keys.values() for key in group])[0]:
            counts = self._ask(*keys.values()) if len(keys) > 1 else [1]
            ready = [watch for watch, count in zip(keys, counts, strict=True) if count]
            if not ready:
                return True
        for watch in ready:
            self.unwatch(watch)
            watch.notify()
        return bool(ready)

    def _wait(self, longest: float) -> None:
        watches = list(self._watches)
        seconds = min([longest, *(watch.due - time() for watch in watches if watch.due is not None)])
        if self._connection is None or all(watch.only_when_due for watch in watches):
            self._waker.wait(seconds)
        elif not self._tracking:
            self._waker.wait(min(seconds, _POLL_SECONDS))
        elif not self._connection.can_read(0):
            self._waker.wait(seconds, socket_of(self._connection))

    def _ask(self, *groups: list[str]) -> list[int]:
        connection = self._connection or self._connect()
        connection.send_packed_command(connection.pack_commands([("EXISTS", *keys) for keys in groups]), False)
        return [_read_count(connection) for _ in groups]

    def _connect(self) -> Connection:
        if not self._tracking:
            self._connection = self._server.connect()
            return self._connection
        try:
            self._connection = self._server.connect(protocol=3)
            self._connection.send_command("CLIENT", "TRACKING", "ON", check_health=False)
            self._connection.read_response()
        except (redis.ResponseError, redis.AuthenticationError) as error:  # without HELLO, Valkey says "log in"
            self._disconnect()
            self._connection = self._server.connect()  # if this fails too, tracking was not the cause
            self._tracking = False
            logger.warning("The broker refused CLIENT TRACKING, so idle serial queues are polled: %s", describe(error))
        return self._connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(*REDIS_ERRORS):
                connection.disconnect()
