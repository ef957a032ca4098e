"""Does the worker's blocking calls to one service, such as the result backend, and repeats those that fail.

A blocking call may trigger the user's callbacks: ``on_locked`` and errbacks. Those run in other threads, so that a slow
one does not hold up the service's next call.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import cast

from celery_lockable import threads
from celery_lockable.background.command_sender import OnReply
from celery_lockable.background.loop import Clock
from celery_lockable.compat.django_connections import closing_connections
from celery_lockable.fork_gate import FOREIGN_CODE
from celery_lockable.outcome import Callback, collecting_callbacks
from celery_lockable.store.commands import BlockingCall, Conversation, Service
from celery_lockable.store.failures import describe
from celery_lockable.threads import UNEXPECTED, Role, Waker

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
_SLOW_SECONDS = 0.1
#: The most threads for one callback. There are few, as each thread may hold a connection to the user's database.
_MOST_THREADS = 8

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


class CallbackRunners:
    """Runs the user's callbacks. Each callback has its own runner, so a slow one delays only its own later calls."""

    def __init__(self) -> None:
        self._runners: dict[Hashable, Runner] = {}

    @property
    def are_at_work(self) -> bool:
        return any(runner.unfinished for runner in self._runners.copy().values())

    @property
    def are_backed_up(self) -> bool:
        """Whether any callback waits for a thread."""
        return any(runner.is_backed_up for runner in self._runners.copy().values())

    def start(self, callbacks: Sequence[Callback], then: Callable[[], object] = lambda: None) -> None:
        """Call the callbacks in order in another thread, and ``then`` after them."""

        def call() -> None:
            for callback in callbacks:
                try:
                    with closing_connections():
                        callback.call()
                except (Exception, SystemExit):
                    logger.exception("The callback %s failed", callback.name)
            with closing_connections():
                then()

        if callbacks:
            names = tuple(callback.name for callback in callbacks)
            self._runners.setdefault(names, Runner(_MOST_THREADS)).submit(call)


class BlockingCalls:
    """The queue of blocking calls to one service. One runner does them, one at a time."""

    def __init__(self, service: Service, clock: Clock, callbacks: CallbackRunners, on_reply: OnReply) -> None:
        self._service, self._clock, self._callbacks, self._on_reply = service, clock, callbacks, on_reply
        # A thread has its own connections to the broker and to the result backend, so those two threads stay.
        self._runner = Runner(idle_seconds=math.inf if service in (Service.BROKER, Service.BACKEND) else 10)
        self._queue: deque[Conversation[object]] = deque()
        self._failed: deque[Conversation[object]] = deque()
        self._pause, self._retry_at, self._late_at = _FIRST_PAUSE, 0.0, math.inf

    @property
    def is_in_trouble(self) -> bool:
        return bool(self._failed) or monotonic() > self._late_at

    def submit(self, conversation: Conversation[object]) -> None:
        self._queue.append(conversation)
        self._runner.submit(self._do_next)

    def stop_retrying(self, conversation: Conversation[object]) -> None:
        """Fail the conversation's blocking call at once, if it waits here and the service is in trouble."""
        if self.is_in_trouble:
            for waiting in (self._queue, self._failed):
                with suppress(ValueError):
                    waiting.remove(conversation)
                    self._on_reply(conversation, TimeoutError(f"the {self._service.value} is not answering"))

    def _do_next(self) -> None:
        """Do a new blocking call, or if there is none, one that has failed and whose pause is over."""
        is_retry_due = not self._queue and monotonic() >= self._retry_at
        try:
            conversation = (self._failed if is_retry_due else self._queue).popleft()
        except IndexError:
            return
        with closing_connections(), collecting_callbacks() as callbacks:
            self._do(conversation, callbacks)
        if self._failed and monotonic() >= self._retry_at:
            self._runner.submit(self._do_next)

    def _do(self, conversation: Conversation[object], callbacks: list[Callback]) -> None:
        """Do one blocking call and answer it. One that must be retried goes to the back, in case it is at fault."""
        call = cast(BlockingCall[object], conversation.awaited)
        self._late_at = monotonic() + _SLOW_SECONDS
        try:
            reply = call.do()
        except Exception as error:
            if call.until_it_works and conversation.retries_in_outage:
                self._try_later(conversation, error)
                return self._callbacks.start(callbacks)
            reply = error
        finally:
            self._late_at = math.inf
        if not self._failed:
            self._pause = _FIRST_PAUSE
        if callbacks and call.until_it_works:  # the message stays unacknowledged, so they survive this worker's death
            self._callbacks.start(callbacks, then=partial(self._on_reply, conversation, reply))
        else:  # a lane's other calls may be waiting for this reply
            self._callbacks.start(callbacks.copy())
            self._on_reply(conversation, reply)

    def _try_later(self, conversation: Conversation[object], error: Exception) -> None:
        if self._pause == _FIRST_PAUSE:
            cause = f"{type(error).__name__}: {describe(error)}"
            logger.error("The %s fails, so calls wait for their ending to be recorded. %s", self._service.value, cause)
        self._failed.append(conversation)
        if monotonic() >= self._retry_at:
            self._retry_at = monotonic() + self._pause
            self._clock.call_later(self._pause, partial(self._runner.submit, self._do_next))
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)
