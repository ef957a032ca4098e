"""Makes a fork wait until none of our threads can be holding a lock that the child may need.

A child inherits each lock as it was, but not the thread that would free it. Say that our thread is setting up the
result backend's client, which kombu does under a lock. A child that is forked then can never store a result.
Imports, log streams, name lookups and the user's errbacks take locks too.

So a thread is *inside* a gate while it works, and goes outside while it waits for work. A fork closes the gate, and
waits until it is empty. No thread can come in until the fork is over.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from time import sleep

from celery_lockable.compat.django_connections import close_pools

logger = logging.getLogger(__name__)

#: A fork counts these pauses instead of reading a clock, so that it does not give up early on a machine that stalls.
_PAUSE_SECONDS = 0.002
_LONGEST_WAIT = 10


class Gate:
    """Tracks which threads are at work, so that a fork can wait for them.

    A fork stops waiting once no thread has left for ``patience`` seconds, as a server may never answer them.
    """

    def __init__(self, patience: float) -> None:
        self._patience, self.is_closed = patience, False
        #: The threads that are inside. The value turns False when a fork gives up, so a hung call delays only one fork.
        self._inside: dict[int, bool] = {}

    def enter(self) -> None:
        thread = get_ident()
        self._inside[thread] = True  # before the look at `is_closed`, as a fork does these two the other way round
        while self.is_closed:
            self._inside.pop(thread, None)
            sleep(_PAUSE_SECONDS)
            self._inside[thread] = True

    def leave(self) -> bool:
        """Take this thread out of the gate. Return whether it was inside."""
        return self._inside.pop(get_ident(), None) is not None

    @contextmanager
    def inside(self) -> Iterator[None]:
        if is_new := get_ident() not in self._inside:
            self.enter()
        try:
            yield
        finally:
            if is_new:
                self.leave()

    @contextmanager
    def outside(self) -> Iterator[None]:
        was_inside = self.leave()
        try:
            yield
        finally:
            if was_inside:
                self.enter()

    def close(self) -> bool:
        """Let no thread in, and wait for those that are inside. Return whether they have all left."""
        self.is_closed, fewest, idle = True, len(self._inside), 0.0
        for _ in range(int(_LONGEST_WAIT / _PAUSE_SECONDS)):
            if not (awaited := self._awaited()):
                return True
            if len(awaited) < fewest:  # threads may queue for one lock, so each that leaves gives the others time
                fewest, idle = len(awaited), 0.0
            if (idle := idle + _PAUSE_SECONDS) > self._patience:
                break
            sleep(_PAUSE_SECONDS)
        for thread in self._awaited():
            if thread in self._inside:
                self._inside[thread] = False
        return False

    def _awaited(self) -> list[int]:
        return [thread for thread, is_awaited in self._inside.copy().items() if is_awaited and thread != get_ident()]


#: The gate for the user's callbacks, the result backend and the broker.
FOREIGN_CODE = Gate(patience=2)
#: The gate for the threads that keep time and talk to Redis. They take a lock only for a moment, to log or to connect.
OWN_CODE = Gate(patience=0.1)


def guard_forks() -> None:
    """From now on, each fork of this process waits for our threads."""
    pid = os.getpid()

    def close_gates() -> None:
        if os.getpid() != pid:  # a task forks, and the worker's threads are not there
            return
        if not FOREIGN_CODE.close():  # this gate first, as leases must be renewed for as long as that takes
            logger.warning(
                "A new pool process starts while a callback, the result backend or the broker keeps a thread busy. "
                "If that thread holds a lock which the process needs, it may hang."
            )
        close_pools()
        OWN_CODE.close()

    def open_gates() -> None:
        FOREIGN_CODE.is_closed = OWN_CODE.is_closed = False

    os.register_at_fork(before=close_gates, after_in_parent=open_gates, after_in_child=open_gates)
