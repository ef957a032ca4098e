"""Where the worker's own steps run: one at a time, on Celery's event loop if it has one."""

from __future__ import annotations

import heapq
import itertools
import logging
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from socket import socket
from time import monotonic, sleep

from kombu.asynchronous import Hub

from celery_lockable import signals
from celery_lockable.compat.pool import Pool
from celery_lockable.store import native
from celery_lockable.store.failures import describe

logger = logging.getLogger(__name__)

UNEXPECTED = "celery_lockable met an unexpected error and carries on"

Step = Callable[[], object]


class Waker:
    """A pipe that any thread or signal handler may use to wake one that waits on sockets."""

    def __init__(self) -> None:
        read, write = os.pipe()
        os.set_blocking(read, False)
        os.set_blocking(write, False)
        self._read, self._write = open(read, "rb", 0), open(write, "wb", 0)  # noqa: SIM115

    def __del__(self) -> None:
        self._read.close()
        self._write.close()

    def fileno(self) -> int:
        return self._read.fileno()

    def wake(self) -> None:
        self._write.write(b"x")

    def clear(self) -> None:
        self._read.read(4096)

    def wait(self, timeout: float, socket: socket | None = None) -> bool:
        """Return whether ``socket`` is readable."""
        poll = select.poll()
        poll.register(self.fileno(), select.POLLIN)
        if socket is not None:
            poll.register(socket.fileno(), select.POLLIN)
        ready = {fd for fd, _ in poll.poll(max(timeout, 0) * 1000)}
        if self.fileno() in ready:
            self.clear()
        return bool(ready - {self.fileno()})


class Loop:
    """Celery's own timers and callbacks will not do: a reconnect clears them, and not all can be set from a thread."""

    def __init__(self, hub: Hub) -> None:
        #: Held by every step. Take it to act as one from a callback of Celery's.
        self.mutex = threading.RLock()
        self.closed = self._is_woken = False
        self._hub, self._waker = hub, Waker()
        self._steps: deque[Step] = deque()
        self._timed: deque[tuple[float, int, Step]] = deque()
        self._order, self._alarm = itertools.count(), native.Alarm()

    def start(self) -> None:
        native.start_thread(self._keep_time)
        if self._hub is None:  # under gevent this is a greenlet
            threading.Thread(target=self._read, name="celery_lockable", daemon=True).start()

    def attach(self) -> None:
        self._hub.add_reader(self._waker.fileno(), self.drain)
        self._waker.wake()  # in case a signal handler broke into an earlier `post` or `drain`

    def post(self, step: Step) -> None:
        """Safe from any thread."""
        self._steps.append(step)
        if self.closed:  # a pool's thread can outlive a cold shutdown
            self.drain()
        elif not self._is_woken:
            self._is_woken = True
            self._waker.wake()

    def wake(self) -> None:
        self._waker.wake()

    def later(self, seconds: float, step: Step) -> None:
        self._timed.append((monotonic() + seconds, next(self._order), step))
        self._alarm.ring()

    def run(self, step: Step) -> None:
        with self.mutex:
            try:
                step()
            except Exception:
                logger.exception(UNEXPECTED)

    def run_with_followers(self, step: Step) -> None:
        """Run ``step``, and then what it posts. Leaving those to Celery's next turn would cost more than they do."""
        was_woken, self._is_woken = self._is_woken, True
        try:
            self.run(step)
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
        self._alarm.ring()
        self.drain()
        self._waker.wake()

    def drain(self) -> None:
        self._waker.clear()
        self._is_woken = False
        self._run_posted()

    def _run_posted(self) -> None:
        with self.mutex:
            for _ in range(len(self._steps)):  # a step that posts another must not starve Celery
                if self._steps:
                    self.run(self._steps.popleft())

    def _read(self) -> None:
        signals.call_receivers.set(native.call_out)
        while not self.closed:
            self._waker.wait(1)
            self.drain()

    def _keep_time(self) -> None:
        heap: list[tuple[float, int, Step]] = []
        while not self.closed:
            while self._timed:
                heapq.heappush(heap, self._timed.popleft())
            with suppress(IndexError):
                while heap[0][0] <= monotonic():
                    self.post(heapq.heappop(heap)[2])
            self._alarm.wait(heap[0][0] - monotonic() if heap else 60)
