"""A rate, as a run limit. The worker counts a start just before the body, and holds nothing after that."""

from __future__ import annotations

from celery_lockable.limits.passing import Passing
from celery_lockable.limits.protocol import Start
from celery_lockable.limits.run_limit import SHORT_WAIT, Attempt, InLine
from celery_lockable.limits.running import Grant
from celery_lockable.model.run_limits import RunLimit
from celery_lockable.model.verdicts import GRANTED, Verdict
from celery_lockable.store.rates import Counted, RateLine


class RateTurn(InLine, Passing):
    def __init__(self, attempt: Attempt, limit: RunLimit) -> None:
        self._rate = RateLine(attempt.received.store, limit.name, limit.rate, limit.limit)
        super().__init__(attempt, limit, self._rate)
        self._counted: Counted | None = None

    async def reserve(self, start: Start) -> Verdict:
        self._begin_to_ask()
        waiter = self._attempt.waiter
        answer = await self._rate.take("call", waiter.name, waiter.since, SHORT_WAIT)
        if isinstance(answer, Counted):
            self._counted = answer
            return GRANTED
        return self._wait(answer.seconds, is_long=answer.seconds > SHORT_WAIT, may_insist=not answer.is_backing_off)

    def commit(self, grant: Grant) -> None:
        # If there is an old note, `release` must still leave the line. That makes a worker clear the note.
        self._is_known = bool(self._counted and self._counted.has_old_note)

    async def undo(self) -> None:
        """Without a reply to ``reserve`` there is nothing to undo with, and at worst one start goes unused."""
        counted, self._counted = self._counted, None
        if counted:
            await self._rate.undo(self._attempt.waiter, counted, self._kept_for)
