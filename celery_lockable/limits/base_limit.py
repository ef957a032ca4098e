"""The base class for a limit that needs only part of the ``Limit`` protocol."""

from __future__ import annotations

from collections.abc import Hashable

from celery_lockable.limits.protocol import Start
from celery_lockable.limits.running import Grant
from celery_lockable.model.verdicts import GRANTED, Drop, Ending, Room, Verdict, Wait


class BaseLimit:
    """A ``Limit`` that lets every call pass and holds nothing. A subclass overrides the methods that it needs."""

    arrival_order = start_order = 0
    time_limit: float | None = None
    line: Hashable = None

    async def on_receive(self) -> Verdict:
        return GRANTED

    async def reserve(self, start: Start) -> Verdict:
        return GRANTED

    def commit(self, grant: Grant) -> None:
        pass

    async def undo(self) -> None:
        pass

    async def park(self, wait: Wait, room: Room) -> Drop | Wait | None:
        return None

    async def release(self, ending: Ending) -> None:
        pass

    def suspend_renewal(self) -> None:
        pass

    def resume_renewal(self) -> None:
        pass
