"""Keeps one delivery's work in Redis in order: a piece at a time, and each release after all that came before it."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Hashable, Sequence
from time import monotonic

from celery_lockable.background.conversations import Conversations
from celery_lockable.background.loop import Action
from celery_lockable.errors import RedisUnavailable
from celery_lockable.store.commands import Conversation, T
from celery_lockable.threads import UNEXPECTED

logger = logging.getLogger(__name__)

_SLOW_SECONDS = 0.5


class WorkInOrder:
    """One delivery's work under way. Use it from the loop."""

    def __init__(self, conversations: Conversations) -> None:
        self._conversations = conversations
        self._current: Conversation[object] | None = None
        self._began_at, self._clean_ups = 0.0, 0
        self._after_current: Action | None = None
        self._after_all: Action | None = None
        # If none of this delivery's commands reached Redis, there is nothing to release, so the release is not retried.
        self._was_refused = self._has_reached_redis = False

    def take(
        self,
        work: Awaitable[T],
        then: Callable[[T | Exception], object],
        *,
        retry_in_outage: bool,
        order_key: Hashable = None,
    ) -> None:
        """Start one piece of work, and give ``then`` its result or exception."""

        def on_answer(answer: T | Exception) -> None:
            conversation, self._current = self._current, None
            if isinstance(answer, RedisUnavailable):
                self._was_refused = True
            self._has_reached_redis |= not self._was_refused or (
                conversation is not None and conversation.has_reached_redis
            )
            then(answer)
            self._go_on()

        conversation = self._conversations.run(work, on_answer, retry_in_outage=retry_in_outage, order_key=order_key)
        if conversation:
            self._current, self._began_at = conversation, monotonic()

    @property
    def is_slow(self) -> bool:
        return self._current is not None and monotonic() > self._began_at + _SLOW_SECONDS

    def stop_retrying(self) -> None:
        if self._current:
            self._conversations.stop_retrying(self._current)

    def clean_up(self, works: Sequence[Awaitable[None]], *, retry_in_outage: bool = True) -> None:
        """Run these pieces of work side by side. Nobody needs their answers."""
        self._clean_ups += len(works)
        for work in works:
            self._conversations.run(work, self._on_cleaned, retry_in_outage=retry_in_outage)

    def after_current(self, then: Action) -> None:
        """Call ``then`` once the work from :meth:`take` has ended, without waiting for clean-ups."""
        self._after_current = then
        self._go_on()

    def when_all_over(self, then: Action) -> None:
        self._after_all = then
        self._go_on()

    def finish(self, releases: Callable[[], Sequence[Awaitable[None]]], then: Action) -> None:
        """Stop retrying, run the releases once all earlier work has ended, and call ``then`` after them."""

        def release() -> None:
            self.clean_up(releases(), retry_in_outage=self._has_reached_redis or not self._was_refused)
            self.when_all_over(then)

        self._after_current = None
        self.when_all_over(release)
        self.stop_retrying()

    def _on_cleaned(self, error: Exception | None) -> None:
        if error and not isinstance(error, RedisUnavailable):
            logger.error(UNEXPECTED, exc_info=error)
        self._clean_ups -= 1
        self._go_on()

    def _go_on(self) -> None:
        if not self._current and (then := self._after_current):
            self._after_current = None
            then()
        if not (self._current or self._clean_ups) and (then := self._after_all):
            self._after_all = None
            then()
