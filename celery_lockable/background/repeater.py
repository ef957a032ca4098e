"""Runs one coroutine again and again, with the pause that it asks for."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from time import monotonic

from celery_lockable.background.conversations import Conversations
from celery_lockable.background.loop import Loop


class Repeater:
    """Runs ``work`` repeatedly, never twice at once. ``work`` returns the seconds until its next run."""

    def __init__(self, work: Callable[[], Awaitable[float]], loop: Loop, conversations: Conversations) -> None:
        self._work, self._loop, self._conversations = work, loop, conversations
        self._due_at, self._is_running = math.inf, False

    def run_soon(self) -> None:
        """From any thread: run the work without waiting for its pause to end."""
        self._loop.post(self._make_due)

    def _make_due(self) -> None:
        self._due_at = 0
        self._run_if_due()

    def _run_if_due(self) -> None:
        if not (self._is_running or self._loop.closed) and monotonic() >= self._due_at:
            self._due_at, self._is_running = math.inf, True
            self._conversations.run(self._work(), self._on_end, retry_in_outage=False)

    def _on_end(self, pause: float | Exception) -> None:
        self._is_running = False
        if isinstance(pause, Exception):
            raise pause
        self._due_at = min(self._due_at, monotonic() + pause)
        self._loop.later(self._due_at - monotonic(), self._run_if_due)
