"""Wakes the calls whose turn at a run limit has come."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from functools import partial

from celery_lockable.compat.types import App, Producer
from celery_lockable.limits.lane_sending import send_slots
from celery_lockable.store.call_lines import CallLine, Outcome
from celery_lockable.store.lanes import Lane, Slot, lane_and_token

#: From any thread, it starts work after some seconds. Nobody waits for that work, and an outage may cut it short.
InBackground = Callable[[float, Callable[[], Awaitable[object]]], None]
#: It returns whether this worker takes a woken call itself, which saves the way through the broker.
TakeHere = Callable[[Slot], bool]


class Sleepers:
    def __init__(self, app: App, producer: Callable[[], Producer], in_background: InBackground) -> None:
        self._app, self._producer, self._in_background = app, producer, in_background

    async def follow_up(self, line: CallLine, outcome: Outcome, take_here: TakeHere | None = None) -> None:
        has_others = await self.wake(line, outcome, take_here)
        if outcome.next_look is not None:
            await line.look_within(outcome.next_look, tell_all=has_others)

    def follow_up_soon(self, line: CallLine, outcome: Outcome) -> None:
        self._in_background(0, partial(self.follow_up, line, outcome))

    async def wake(self, line: CallLine, outcome: Outcome, take_here: TakeHere | None = None) -> bool:
        """Return whether some calls are left to other workers, as this one does not know their tasks.

        Such a call may be another application's, which shares the Redis but not the broker.
        """
        ours = [note for note in outcome.to_wake if json.loads(note)["task"] in self._app.tasks]
        for note in ours[1:]:  # side by side, so that they share their round trips
            self._in_background(0, partial(self._wake_one, line, note))
        if ours:
            await self._wake_one(line, ours[0], take_here)
        return len(ours) < len(outcome.to_wake)

    async def _wake_one(self, line: CallLine, note: bytes, take_here: TakeHere | None = None) -> None:
        name, ticket = lane_and_token(json.loads(note)["slot"])
        lane = Lane(line.store, name)
        slots = await lane.wake(ticket)
        if not (slots and take_here and take_here(slots[0])):
            await send_slots(self._app, lane, slots, self._producer)
        await line.woken(note)
