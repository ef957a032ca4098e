"""The commands of a rate limit. See ``lua/includes/rate.lua``."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.call_lines import RATE, CallLine, Waiter
from celery_lockable.store.commands import Command, Reply, ignore
from celery_lockable.store.lease import millis


class Counted(NamedTuple):
    """One start has been counted. Its first two fields are what it takes to undo that."""

    paid_before: int
    paid_after: int
    #: No call waits, but Redis still has a note that says to wake one. A worker may have died while it woke that call.
    has_old_note: bool


class NotYet(NamedTuple):
    seconds: float
    since: int  #: its arrival. Pass it when asking again, to keep the place in line.
    is_backing_off: bool


class RateLine(CallLine):
    def __init__(self, store: Store, name: str, per_second: float = 1, burst: int = 1) -> None:
        super().__init__(store, RATE, name)
        self._interval, self._burst = math.ceil(round(1e6 / per_second, 3)), burst

    def note(self, waiter: Waiter, **more: object) -> str:
        return super().note(waiter, interval=self._interval, burst=self._burst, **more)

    def take(self, who: Literal["thread", "call"], name: str, since: int, patience: float) -> Command[Counted | NotYet]:
        """Count a start, or stand in line and promise to ask again within ``patience``. With 0, do not stand in line.

        A lost reply can make it count two starts, which only leaves one unused.
        """
        arguments = (who, name, since, self._interval, self._burst, millis(patience) if patience else 0)
        return self.command("take", _read_answer, *arguments)

    def undo(self, waiter: Waiter, counted: Counted, back_in: float) -> Command[None]:
        paid = (counted.paid_before, counted.paid_after)
        return self.command("undo", ignore, waiter.name, waiter.since, *paid, millis(back_in))

    async def end_back_off(self) -> bool:
        """Return whether there was one. Sleepers are seen to either way, as an earlier try may have been cut short."""
        was_backing_off, has_sleepers = await self.command("end_back_off", tuple)
        if has_sleepers:
            await self.look_within(0)
        await self._list_back_off(0)
        return bool(was_backing_off)

    async def back_off(self, seconds: float) -> None:
        await self._list_back_off(await self.command("back_off", int, millis(seconds)))

    def _list_back_off(self, ms: int) -> Command[None]:
        return Command("limits/list_back_off", [self.store.keys.back_offs], (self.name, ms), ignore)


def _read_answer(reply: Reply) -> Counted | NotYet:
    if reply[0]:
        return NotYet(reply[0] / 1e6, reply[1], bool(reply[2]))
    return Counted(reply[1], reply[2], bool(reply[3]))
