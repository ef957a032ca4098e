"""Wakes the asyncio tasks that wait for permits, from one thread and one connection.

A release pushes a fence to the wake list of the first in line. So for each lock, only this process's first waiter can
be the next to wake. The thread blocks on all of those lists with one ``BLPOP``. When it must watch another list, it is
*interrupted*: a push to a list of its own ends that ``BLPOP``.

On a Cluster a ``BLPOP`` cannot span hash slots, so there each slot that has waiters has its own listener.
"""

from __future__ import annotations

import asyncio
import math
from bisect import insort
from time import monotonic

from redis.crc import key_slot

from celery_lockable import threads
from celery_lockable.locks.asyncio_sender import call_in_loop, sender_for, settle
from celery_lockable.per_process import PerProcess
from celery_lockable.store.blocking import block
from celery_lockable.store.commands import Command, ignore
from celery_lockable.store.keys import SemaphoreKeys
from celery_lockable.store.server import Server, unwrap

#: How long a listener stays for the next waiter before its thread ends.
_IDLE_SECONDS = 1.0
#: How long a listener waits for an interrupt that is on its way.
_INTERRUPT_SECONDS = 1
#: Added to each BLPOP's timeout, so that rounding cannot make it look like a broken connection.
_MARGIN = 0.01


class Sleeper:
    """One task's place in a line. It may sleep several times, and asks Redis again in between."""

    woken: asyncio.Future[object]

    def __init__(self, server: Server, keys: SemaphoreKeys) -> None:
        self._server, self.keys = server, keys
        self.turn, self.until = 0, 0.0
        self._missed_a_wake = False

    async def sleep(self, turn: int, seconds: float) -> bytes | None:
        """Return the wake list's message as soon as a permit is handed over. None means "ask again"."""
        if self._missed_a_wake:
            self._missed_a_wake = False
            return None
        loop = asyncio.get_running_loop()
        self.turn, self.until, self.woken = turn, monotonic() + seconds, loop.create_future()
        timer = loop.call_later(seconds, settle, self.woken, None)
        listener = _listen(self._server, self)

        def stop(_: object) -> None:
            timer.cancel()
            listener.remove(self)

        # Not in a `finally`: the garbage collector may run that in a thread that already holds `_guard`.
        self.woken.add_done_callback(stop)
        message: bytes | None = unwrap(await self.woken)
        return message

    def wake(self, sleep: asyncio.Future[object], news: object) -> None:
        """End a sleep, in the task's loop. A fence counts only for the sleep it was popped for, as it may lapse."""
        if not sleep.done():
            sleep.set_result(news)
        elif not self.woken.done():
            self.woken.set_result(None)
        else:
            self._missed_a_wake = True


class _Listener:
    """Blocks on the wake lists of this process's waiting tasks, for one server or one hash slot of a Cluster."""

    def __init__(self, server: Server, slot: int | None, interrupt_key: str) -> None:
        self._server, self._slot, self._interrupt_key = server, slot, interrupt_key
        self._lines: dict[str, list[Sleeper]] = {}  # for each lock, in order of turn
        self._watched: set[str] | None = None  # the lists of the BLPOP, or None if another is about to be sent
        self._watched_until = 0.0  # when that BLPOP times out
        self._interrupts = 0  # sent, and not yet popped
        self._alarm = threads.Alarm()

    def add(self, sleeper: Sleeper) -> None:
        """Put a sleeper in its lock's line. The caller must hold ``_guard``."""
        line = self._lines.setdefault(sleeper.keys.line, [])
        insort(line, sleeper, key=lambda each: each.turn)
        self._watch(line[0])
        self._alarm.ring()

    def remove(self, sleeper: Sleeper) -> None:
        with _guard.get():
            if line := self._take_out(sleeper):
                self._watch(line[0])

    def _take_out(self, sleeper: Sleeper) -> list[Sleeper]:
        """Remove a sleeper from its line, and return the rest of that line."""
        line = self._lines.get(sleeper.keys.line, [])
        if sleeper in line:
            line.remove(sleeper)
            if not line:
                del self._lines[sleeper.keys.line]
        return line

    def _watch(self, sleeper: Sleeper) -> None:
        if self._watched is not None and sleeper.keys.wake not in self._watched:
            self._watched, self._interrupts = None, self._interrupts + 1
            # The interrupt lasts as long as the BLPOP, as a starved thread may not even have sent that yet.
            seconds = max(math.ceil(self._watched_until - monotonic()), _INTERRUPT_SECONDS)
            interrupt = Command("semaphore/interrupt", (self._interrupt_key,), (seconds,), ignore)
            sender_for(self._server, self._interrupt_key).put(interrupt, author=self)

    def serve(self) -> None:
        while True:
            was_called = self._alarm.wait(_IDLE_SECONDS)
            while self._lines or self._interrupts:
                self._block_once()
            with _guard.get():
                if not (was_called or self._lines):
                    del _listeners.get()[self._server, self._slot]
                    return

    def _block_once(self) -> None:
        with _guard.get():
            now = monotonic()
            for line in list(self._lines.values()):
                while line and line[0].until <= now:  # its timer wakes it, unless its loop has stopped
                    self._take_out(line[0])
            firsts = {line[0].keys.wake: (line[0], line[0].woken) for line in self._lines.values()}
            if not (firsts or self._interrupts):
                return
            until = min((sleeper.until for sleeper, _ in firsts.values()), default=now + _INTERRUPT_SECONDS)
            self._watched, self._watched_until = set(firsts), until
        try:
            popped, error = block(self._server, until - now + _MARGIN, "BLPOP", self._interrupt_key, *firsts), None
        except Exception as failure:
            popped, error = None, failure
        with _guard.get():
            self._watched = None
            if popped is None:
                self._interrupts = 0
                if error or monotonic() < until:  # the connection broke, perhaps with a fence on its way
                    everyone = [(each, each.woken) for line in self._lines.values() for each in line]
                    for sleeper, sleep in {*everyone, *firsts.values()}:
                        self._wake(sleeper, sleep, error)
            elif first := firsts.get(popped[0].decode()):
                self._wake(*first, popped[1])
            else:
                self._interrupts = max(self._interrupts - 1, 0)

    def _wake(self, sleeper: Sleeper, sleep: asyncio.Future[object], news: object) -> None:
        self._take_out(sleeper)
        call_in_loop(sleep, sleeper.wake, sleep, news)


_listeners: PerProcess[dict[tuple[Server, int | None], _Listener]] = PerProcess(dict)
#: Guards ``_listeners`` and the state of each.
_guard = PerProcess(threads.new_lock)


def _listen(server: Server, sleeper: Sleeper) -> _Listener:
    slot = key_slot(sleeper.keys.wake.encode()) if server.is_cluster else None
    with _guard.get():
        if (listener := _listeners.get().get((server, slot))) is None:
            listener = _Listener(server, slot, f"{sleeper.keys.wake}:nudge")
            threads.start(threads.Role.ASYNCIO_WAITERS, listener.serve)
            _listeners.get()[server, slot] = listener
        listener.add(sleeper)
    return listener
