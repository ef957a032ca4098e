"""Work that waits for Redis or for the result backend to come back. The worker's other tasks go on meanwhile.

The broker needs no such queue: if a lane's call cannot be published, its slot lapses and ``recovery`` sends it again.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic, sleep

from celery_lockable.errors import LockableError, RedisUnavailable
from celery_lockable.store import Store, native
from celery_lockable.store.commands import Command, Conversation, T
from celery_lockable.store.failures import describe
from celery_lockable.worker.loop import UNEXPECTED, Loop, Step

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0


class RedisRetries:
    """While Redis is down, work waits here in order. Only :meth:`run_now` may be called from outside the loop."""

    def __init__(self, loop: Loop, store: Callable[[], Store]) -> None:
        self._loop, self._store = loop, store
        self._waiting: deque[Step] = deque()
        self.is_down = self._probing = self._started = False

    def run(self, work: Awaitable[T], then: Callable[[T], object]) -> Conversation[T]:
        """Send the commands that ``work`` awaits, and give its result to ``then``.

        After an outage it goes on from the command that failed, unless the conversation has been abandoned.
        """
        conversation = Conversation(work)
        if conversation.command is None:  # it needs no Redis
            then(conversation.result)
        else:
            self.when_up(partial(self._continue, conversation, then))
        return conversation

    def run_now(self, work: Awaitable[T]) -> T:
        """For work that cannot wait. In an outage its first command raises RedisUnavailable, without a timeout."""
        return Conversation(work).finish(self._send_unless_down)

    def when_up(self, step: Step) -> None:
        """Run ``step`` now, or after the outage. If it raises RedisUnavailable, it is run again later."""
        if not self.is_down:
            try:
                step()
                return
            except RedisUnavailable as error:
                self._note_outage(error)
        self._waiting.append(step)

    def finish(self, seconds: float) -> None:
        """Before the worker exits. A call whose end Redis never hears of would be taken for interrupted."""
        deadline = monotonic() + seconds
        while not self._run_waiting() and monotonic() < deadline:
            sleep(_PROBE_SECONDS)

    def _continue(self, conversation: Conversation[T], then: Callable[[T], object]) -> None:
        while (command := conversation.command) is not None:
            try:
                reply = self._store().send(command)
            except RedisUnavailable:
                raise
            except Exception as error:
                reply = error
            conversation.answer(reply)
            if conversation.command is None:
                then(conversation.result)

    def _send_unless_down(self, command: Command[object]) -> object:
        if self.is_down:
            raise RedisUnavailable("Redis is unavailable")
        try:
            return self._store().send(command)
        except RedisUnavailable as error:
            self._loop.post(partial(self._note_outage, error))
            raise

    def _note_outage(self, error: RedisUnavailable) -> None:
        if not self.is_down:
            self.is_down = self._probing = True
            logger.warning("Guarded tasks wait until Redis is back. %s", describe(error))
        if not self._started:
            self._started = True
            native.start_thread(self._probe)

    def _probe(self) -> None:
        """In a thread, as each try can take a whole timeout. It stays: under gevent each new one would leak a hub."""
        while True:
            native.sleep(_PROBE_SECONDS)
            if self._loop.closed:
                return
            if self._probing:
                with suppress(LockableError):
                    store = self._store()
                    store.server.count_keys([store.keys.serial.leases])
                    self._probing = False
                    self._loop.post(self._resume)

    def _resume(self) -> None:
        if self._run_waiting():
            self.is_down = False
            logger.info("Redis is back; guarded tasks go on")
        else:
            self._probing = True

    def _run_waiting(self) -> bool:
        with self._loop.mutex:
            while self._waiting:
                try:
                    self._waiting[0]()
                except RedisUnavailable:
                    return False
                except Exception:
                    logger.exception(UNEXPECTED)
                self._waiting.popleft()
            return True


class BackendRetries:
    """While the result backend fails, the endings that we must record wait here. Use it from the loop."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._pause = loop, _FIRST_PAUSE
        self._waiting: deque[tuple[Step, Step]] = deque()

    def run(self, record: Step, then: Step = lambda: None) -> bool:
        """Call ``record`` until it succeeds, and after that ``then``. Return whether that happened now."""
        if not self._waiting and self._try(record, then):
            return True
        self._waiting.append((record, then))
        if len(self._waiting) == 1:
            self._loop.later(self._pause, self._try_next)
        return False

    def _try(self, record: Step, then: Step) -> bool:
        try:
            record()
        except Exception as error:
            if self._pause == _FIRST_PAUSE:
                cause = f"{type(error).__name__}: {describe(error)}"
                logger.error("The result backend fails, so calls wait for their ending to be recorded. %s", cause)
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)
            return False
        self._loop.run(then)
        return True

    def _try_next(self) -> None:
        """One that fails goes to the back, in case the fault is its own."""
        if recorded := self._try(*self._waiting[0]):
            self._waiting.popleft()
        else:
            self._waiting.rotate(-1)
        if self._waiting:
            self._loop.later(0 if recorded else self._pause, self._try_next)
        else:
            self._pause = _FIRST_PAUSE
