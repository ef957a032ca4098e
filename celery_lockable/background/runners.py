"""Runs blocking work in other threads, so that the worker's loop never waits for it."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from time import monotonic

from celery_lockable import threads
from celery_lockable.fork_gate import FOREIGN_CODE
from celery_lockable.threads import UNEXPECTED, Role, Waker

logger = logging.getLogger(__name__)

Work = Callable[[], object]


class Runner:
    """Does work in the order of its submission, in up to ``most_threads`` threads. Use it from any thread.

    A thread starts when there is work for it, and ends after ``idle_seconds`` without any.
    """

    def __init__(self, most_threads: int = 1, idle_seconds: float = 10) -> None:
        self._most_threads, self._idle_seconds, self._mutex = most_threads, idle_seconds, threads.new_lock()
        self._queue: deque[Work] = deque()
        self._idle: list[Waker] = []
        self._count = self.unfinished = 0

    @property
    def is_backed_up(self) -> bool:
        """Whether any work waits for a thread."""
        return self.unfinished > self._count

    def submit(self, work: Work) -> None:
        with self._mutex:
            self._queue.append(work)
            self.unfinished += 1
            idle = self._idle.pop() if self._idle else None
            needs_a_thread = idle is None and self._count < min(self.unfinished, self._most_threads)
            self._count += needs_a_thread
        if idle:
            idle.wake()
        elif needs_a_thread:
            self._add_thread()

    def _add_thread(self) -> None:
        try:
            threads.start(Role.RUNNER, self._serve)
        except RuntimeError as error:
            logger.error("Could not start a thread, so its work waits for the next one: %s", error)
            with self._mutex:
                self._count -= 1

    def _serve(self) -> None:
        waker = Waker()
        while work := self._next(waker):
            with FOREIGN_CODE.inside():
                try:
                    work()
                except Exception:
                    logger.exception(UNEXPECTED)
                del work  # it may hold a large message
            with self._mutex:
                self.unfinished -= 1

    def _next(self, waker: Waker) -> Work | None:
        """Wait for work. Return None if this thread must end."""
        ends_at = monotonic() + self._idle_seconds
        while True:
            with self._mutex:
                if waker in self._idle:
                    self._idle.remove(waker)
                if self._queue:
                    return self._queue.popleft()
                if monotonic() >= ends_at:
                    self._count -= 1
                    return None
                self._idle.append(waker)
            waker.wait(min(ends_at - monotonic(), 3600))
