"""A thread that does the worker's blocking calls to one service: the broker, or the result backend."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import cast

from celery_lockable.outcome import Callback
from celery_lockable.store.commands import Conversation, Errand, Service
from celery_lockable.store.failures import describe
from celery_lockable.worker import callbacks
from celery_lockable.worker.loop import Waker
from celery_lockable.worker.pipeline import Answer

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
_SLOW_SECONDS = 0.1


class ErrandRunner:
    """Under gevent its thread is a greenlet, as Celery's connections then belong to the main thread.

    ``note_under_way`` is called as callbacks start that no errand waits for. It returns what to call at their end.
    """

    def __init__(self, service: Service, answer: Answer, note_under_way: Callable[[], Callable[[], None]]) -> None:
        self._note_under_way = note_under_way
        self._service, self._answer, self._waker = service, answer, Waker()
        self._queue: deque[Conversation[object]] = deque()
        self._failed: deque[Conversation[object]] = deque()
        self._pause, self._retry_at, self._late_at = _FIRST_PAUSE, 0.0, float("inf")
        self._is_idle = False

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"celery_lockable {self._service.value}", daemon=True).start()

    @property
    def is_in_trouble(self) -> bool:
        return bool(self._failed) or monotonic() > self._late_at

    def submit(self, conversation: Conversation[object]) -> None:
        self._queue.append(conversation)
        if self._is_idle:
            self._is_idle = False
            self._waker.wake()

    def hurry(self, conversation: Conversation[object]) -> None:
        """It is no longer patient. If it waits here for a service that is in trouble, fail it now."""
        if self.is_in_trouble:
            for waiting in (self._queue, self._failed):
                with suppress(ValueError):
                    waiting.remove(conversation)
                    self._answer(conversation, TimeoutError(f"the {self._service.value} is not answering"))

    def _run(self) -> None:
        while True:
            self._is_idle = True  # before the look, so that no errand is missed
            try:
                is_retry_due = not self._queue and monotonic() >= self._retry_at
                conversation = (self._failed if is_retry_due else self._queue).popleft()
            except IndexError:
                self._waker.wait(self._retry_at - monotonic() if self._failed else 60)
            else:
                with callbacks.background_job() as collected:
                    self._do(conversation, collected)

    def _do(self, conversation: Conversation[object], collected: list[Callback]) -> None:
        """One that fails goes to the back, in case the fault is its own."""
        errand = cast(Errand[object], conversation.awaited)
        self._is_idle, self._late_at = False, monotonic() + _SLOW_SECONDS
        try:
            reply = errand.do()
        except Exception as error:
            if errand.until_it_works and conversation.is_patient:
                return self._try_later(conversation, error)
            reply = error
        finally:
            self._late_at = float("inf")
        if not self._failed:
            self._pause = _FIRST_PAUSE
        answer = partial(self._answer, conversation, reply)
        if not collected:
            answer()
        elif errand.until_it_works:  # its message stays unacknowledged, so the callbacks survive this worker's death
            callbacks.start(collected, then=answer)
        else:  # a lane's other calls are waiting for this errand
            callbacks.start(collected, then=self._note_under_way())
            answer()
        collected.clear()

    def _try_later(self, conversation: Conversation[object], error: Exception) -> None:
        if self._pause == _FIRST_PAUSE:
            cause = f"{type(error).__name__}: {describe(error)}"
            logger.error("The %s fails, so calls wait for their ending to be recorded. %s", self._service.value, cause)
        self._failed.append(conversation)
        if monotonic() >= self._retry_at:
            self._retry_at, self._pause = monotonic() + self._pause, min(self._pause * 2, _LONGEST_PAUSE)
