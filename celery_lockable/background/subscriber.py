"""Listens to one of our channels in Redis. That only saves time: the worker also asks Redis now and then."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from time import sleep

from celery_lockable import threads
from celery_lockable.background.loop import Loop
from celery_lockable.fork_gate import OWN_CODE
from celery_lockable.store import Store
from celery_lockable.store.failures import REDIS_ERRORS

#: The pause between tries to subscribe. ``hear`` is called after each failed try, so this is also how often to poll.
DEAF_PAUSE = 0.2


class Subscriber:
    """Calls ``hear`` in a thread of its own: with each message on a channel, and with "" if one may be lost."""

    def __init__(self, store: Store, loop: Loop, channel: str, hear: Callable[[str], None]) -> None:
        self._store, self._loop, self._channel, self._hear = store, loop, channel, hear

    def start(self) -> None:
        threads.start(threads.Role.SUBSCRIBER, self._listen)

    def _listen(self) -> None:
        while not self._loop.closed:
            with suppress(Exception):  # an outage, or a user who may not subscribe
                self._listen_until_it_fails()
            self._hear("")
            with OWN_CODE.outside():
                sleep(DEAF_PAUSE)

    def _listen_until_it_fails(self) -> None:
        connection = self._store.server.connect()
        try:
            connection.send_command("SUBSCRIBE", self._channel, check_health=False)
            connection.read_response(push_request=True)
            self._hear("")
            while not self._loop.closed:
                with OWN_CODE.outside():
                    has_news = connection.can_read(self._store.settings.lease / 3)
                if not has_news:  # a dead connection is silent too
                    connection.send_command("SUBSCRIBE", self._channel, check_health=False)
                kind, _, text = connection.read_response(push_request=True)
                if kind == b"message":
                    self._hear(text.decode())
        finally:
            with suppress(*REDIS_ERRORS):
                connection.disconnect()
