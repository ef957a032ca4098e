"""Endings that the worker records itself. While the result backend fails, they wait here and all other work goes on."""

from __future__ import annotations

import logging
from collections import deque

from celery_lockable.store.server import describe
from celery_lockable.worker.loop import Loop, Step

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0


class BackendQueue:
    """Use it from the loop."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._pause = loop, _FIRST_PAUSE
        self._waiting: deque[tuple[Step, Step]] = deque()

    def run(self, record: Step, then: Step) -> bool:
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
                name, text = type(error).__name__, describe(error)
                logger.error(
                    "The result backend fails, so calls wait for their ending to be recorded. %s: %s", name, text
                )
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
