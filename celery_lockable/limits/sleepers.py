"""Wakes the calls whose turn at a run limit has come."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from functools import partial

from celery_lockable.compat.types import App, Producer
from celery_lockable.limits.lane_sending import wake
from celery_lockable.store.call_lines import CallLine, Outcome

#: From any thread, it starts work after some seconds. Nobody waits for that work, and an outage may cut it short.
InBackground = Callable[[float, Callable[[], Awaitable[object]]], None]


class Sleepers:
    def __init__(self, app: App, producer: Callable[[], Producer], in_background: InBackground) -> None:
        self._app, self._producer, self._in_background = app, producer, in_background

    async def follow_up(self, line: CallLine, outcome: Outcome) -> None:
        has_others = await self.wake(line, outcome)
        if outcome.next_look is not None:
            await line.look_within(outcome.next_look, tell_all=has_others)

    def follow_up_soon(self, line: CallLine, outcome: Outcome) -> None:
        self._in_background(0, partial(self.follow_up, line, outcome))

    async def wake(self, line: CallLine, outcome: Outcome) -> bool:
        """Return whether some calls are left to other workers, as this one does not know their tasks.

        Such a call may be another application's, which shares the Redis but not the broker.
        """
        ours = [note for note in outcome.to_wake if json.loads(note)["task"] in self._app.tasks]
        for note in ours[1:]:  # side by side, so that they share their round trips
            self._in_background(0, partial(self._wake_one, line, note))
        if ours:
            await self._wake_one(line, ours[0])
        return len(ours) < len(outcome.to_wake)

    async def _wake_one(self, line: CallLine, note: bytes) -> None:
        await wake(self._app, line.store, json.loads(note)["slot"], self._producer)
        await line.woken(note)
