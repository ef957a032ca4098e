"""Does the worker's blocking calls to one service, such as the result backend, and repeats those that fail."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import cast

from celery_lockable.background import callbacks
from celery_lockable.background.clock import Clock
from celery_lockable.background.command_sender import Answer
from celery_lockable.background.runners import Runner
from celery_lockable.outcome import Callback
from celery_lockable.store.commands import BlockingCall, Conversation, Service
from celery_lockable.store.failures import describe

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
_SLOW_SECONDS = 0.1


class BlockingCalls:
    """The queue of blocking calls to one service. One runner does them, one at a time.

    ``note_under_way`` is called for callbacks that nothing waits for. It returns what to call at their end.
    """

    def __init__(
        self, service: Service, clock: Clock, answer: Answer, note_under_way: Callable[[], Callable[[], None]]
    ) -> None:
        self._service, self._clock, self._answer, self._note_under_way = service, clock, answer, note_under_way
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
                    self._answer(conversation, TimeoutError(f"the {self._service.value} is not answering"))

    def _do_next(self) -> None:
        """Do a new blocking call, or if there is none, one that has failed and whose pause is over."""
        is_retry_due = not self._queue and monotonic() >= self._retry_at
        try:
            conversation = (self._failed if is_retry_due else self._queue).popleft()
        except IndexError:
            return
        with callbacks.background_job() as collected:
            self._do(conversation, collected)
        if self._failed and monotonic() >= self._retry_at:
            self._runner.submit(self._do_next)

    def _do(self, conversation: Conversation[object], collected: list[Callback]) -> None:
        """Do one blocking call and answer it. One that must be retried goes to the back, in case it is at fault."""
        call = cast(BlockingCall[object], conversation.awaited)
        self._late_at = monotonic() + _SLOW_SECONDS
        try:
            reply = call.do()
        except Exception as error:
            if call.until_it_works and conversation.retries_in_outage:
                return self._try_later(conversation, error)
            reply = error
        finally:
            self._late_at = math.inf
        if not self._failed:
            self._pause = _FIRST_PAUSE
        answer = partial(self._answer, conversation, reply)
        if not collected:
            answer()
        elif call.until_it_works:  # the message stays unacknowledged, so the callbacks survive this worker's death
            callbacks.start(collected, then=answer)
        else:  # a lane's other calls are waiting for this blocking call
            callbacks.start(collected, then=self._note_under_way())
            answer()
        collected.clear()

    def _try_later(self, conversation: Conversation[object], error: Exception) -> None:
        if self._pause == _FIRST_PAUSE:
            cause = f"{type(error).__name__}: {describe(error)}"
            logger.error("The %s fails, so calls wait for their ending to be recorded. %s", self._service.value, cause)
        self._failed.append(conversation)
        if monotonic() >= self._retry_at:
            self._retry_at = monotonic() + self._pause
            self._clock.call_later(self._pause, partial(self._runner.submit, self._do_next))
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)
