"""All the limits of one delivery, asked in order. The first that says no gives the answer."""

from __future__ import annotations

from collections.abc import Awaitable, Hashable, Iterable
from operator import attrgetter

from celery_lockable.limits.protocol import Limit, Start
from celery_lockable.limits.running import Grant
from celery_lockable.model.verdicts import GRANTED, Drop, Ending, Granted, Room, Verdict, Wait
from celery_lockable.scheduled_calls.started import Started


class LimitSet:
    """One delivery's limits, used as one. See ``limits.protocol.Limit`` for what each method asks of them."""

    def __init__(self, limits: Iterable[Limit] = ()) -> None:
        self._limits = sorted(limits, key=attrgetter("start_order"))
        self._unanswered = sorted(self._limits, key=attrgetter("arrival_order"))
        self._reserved: list[Limit] = []
        self._suspended = False

    @property
    def order_key(self) -> Hashable:
        return next((limit.order_key for limit in self._limits if limit.order_key is not None), None)

    @property
    def time_limit(self) -> float | None:
        return min((limit.time_limit for limit in self._limits if limit.time_limit), default=None)

    def add(self, limit: Limit) -> None:
        """Add a limit that only needs renewing and releasing."""
        self._limits.append(limit)

    async def receive(self) -> Verdict:
        """Ask each limit that has not granted the message yet. One that says to wait does not stop the others."""
        answer: Verdict = GRANTED
        for limit in list(self._unanswered):
            verdict = await limit.on_receive()
            if isinstance(verdict, Drop):
                return verdict
            if isinstance(verdict, Wait):
                answer = verdict
            else:
                self._unanswered.remove(limit)
        return answer

    async def reserve(self, start: Start) -> Verdict:
        """Reserve each limit in turn, as a Cluster cannot in one script. Unless the body starts, call :meth:`undo`."""
        for limit in self._limits:
            self._reserved.append(limit)  # before it is asked, as its reply may be lost
            verdict = await limit.reserve(start)
            if not isinstance(verdict, Granted):
                self._reserved.pop()
                return verdict
        return GRANTED

    def commit(self, task_id: str) -> Grant:
        grant = Grant(task_id)
        for limit in self._limits:
            limit.commit(grant)
        return grant

    async def store_call(self, wait: Wait, room: Room) -> Verdict:
        for limit in reversed(self._limits):
            if verdict := await limit.store_call(wait, room):
                return verdict
        return wait

    def undo(self) -> list[Awaitable[None]]:
        """Return the work that gives back what is reserved: a piece for each limit, so that they share a round trip."""
        reserved, self._reserved = self._reserved, []
        return [limit.undo() for limit in reversed(reserved)]

    def release(self, ending: Ending) -> list[Awaitable[None]]:
        return [limit.release(ending) for limit in self._limits]

    def report_finished(self) -> None:
        for limit in self._limits:
            if isinstance(limit, Started):
                limit.report_finished()

    def suspend_renewal(self) -> None:
        self._suspended = True
        for limit in self._limits:
            limit.suspend_renewal()

    def resume_renewal(self) -> None:
        if self._suspended:
            self._suspended = False
            for limit in self._limits:
                limit.resume_renewal()
