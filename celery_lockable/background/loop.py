"""Runs the worker's own actions one at a time, on Celery's event loop if it has one, and keeps their timers."""

from __future__ import annotations

import heapq
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic, sleep

from kombu.asynchronous import Hub

from celery_lockable import signals, threads
from celery_lockable.compat.pool import Pool
from celery_lockable.store.failures import describe
from celery_lockable.threads import UNEXPECTED, Role, Waker

logger = logging.getLogger(__name__)

Action = Callable[[], object]
_Timer = tuple[float, int, Action]


class Clock:
    """Calls functions at set times, in a thread that goes on while the worker's loop hangs or is busy.

    Celery's timers will not do: a reconnect may clear them, and not all can be set from a thread.
    """

    def __init__(self) -> None:
        self._new: deque[_Timer] = deque()
        self._timers: list[_Timer] = []
        self._order, self._alarm = itertools.count(), threads.Alarm()
        self._thread, self._is_stopped = threads.OnFirstNeed(Role.CLOCK, self._run), False

    def call_later(self, seconds: float, function: Action) -> None:
        """Call ``function`` after ``seconds``. Any thread may ask. The function must not block, or others run late."""
        self._new.append((monotonic() + seconds, next(self._order), function))
        self._thread.ensure()
        self._alarm.ring()

    def stop(self) -> None:
        self._is_stopped = True
        self._alarm.ring()

    def _run(self) -> None:
        timers = self._timers
        while not self._is_stopped:
            while self._new:
                heapq.heappush(timers, self._new.popleft())
            while timers and timers[0][0] <= monotonic():
                heapq.heappop(timers)[2]()
            self._alarm.wait(timers[0][0] - monotonic() if timers else 60)


class Loop:
    """A queue of actions, to which any thread can post. Without Celery's event loop, a thread of ours runs them."""

    def __init__(self, hub: Hub) -> None:
        #: Held while any action runs. A callback from Celery takes it to run as an action would.
        self.mutex = threading.RLock()
        self.clock, self.closed, self._is_woken = Clock(), False, False
        self._hub, self._waker = hub, Waker()
        self._actions: deque[Action] = deque()
        self._thread = threads.OnFirstNeed(Role.LOOP, self._read)

    def attach(self) -> None:
        self._hub.add_reader(self._waker.fileno(), self.drain)
        self._waker.wake()  # in case a signal handler broke into an earlier `post` or `drain`

    def post(self, action: Action) -> None:
        """Queue an action for the loop. Any thread may call this."""
        self._actions.append(action)
        if self.closed:  # a pool's thread can outlive a cold shutdown
            self.drain()
        elif not self._is_woken:
            if self._hub is None:
                self._thread.ensure()
            self._is_woken = True
            self._waker.wake()

    def wake(self) -> None:
        self._waker.wake()

    def later(self, seconds: float, action: Action) -> None:
        self.clock.call_later(seconds, partial(self.post, action))

    def run(self, action: Action) -> None:
        with self.mutex:
            try:
                action()
            except Exception:
                logger.exception(UNEXPECTED)

    def run_with_followers(self, action: Action) -> None:
        """Run an action, then any that it posts. Leaving them to Celery's next turn costs more than running them."""
        was_woken, self._is_woken = self._is_woken, True
        try:
            self.run(action)
        finally:
            self._is_woken = was_woken
            self._run_posted()

    def run_until(self, done: Callable[[], bool], pool: Pool) -> None:
        """Keep the pool's events going while Celery is out of its loop."""
        while not done():
            if self._hub is None:
                sleep(0.02)
                continue
            try:
                if self._waker.fileno() not in self._hub.readers:  # an error resets the hub, and so does Celery 5.5
                    pool.register_with(self._hub)
                    self.attach()
                next(self._hub.create_loop(), None)
            except Exception as error:  # the broker's connection, most likely
                logger.warning("An event failed while the consumer was stopped: %s", describe(error))
                self._hub.reset()
                sleep(0.1)

    def close(self) -> None:
        self.closed = True
        self.clock.stop()
        self.drain()
        self._waker.wake()

    def drain(self) -> None:
        self._waker.clear()
        self._is_woken = False
        self._run_posted()

    def _run_posted(self) -> None:
        with self.mutex:
            for _ in range(len(self._actions)):  # an action that posts another must not starve Celery
                if self._actions:
                    self.run(self._actions.popleft())

    def _read(self) -> None:
        signals.call_receivers.set(threads.call_out)
        while not self.closed:
            self._waker.wait(1)
            self.drain()
