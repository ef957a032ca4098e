"""A limit on how often one call may start, and how fast, when it keeps killing its worker or being requeued.

With ``max_deliveries`` every start counts. Without it only deaths do, as a task may requeue itself on purpose.
"""

from __future__ import annotations

import logging
from collections.abc import Hashable

from celery_lockable import runtime, values
from celery_lockable.compat.requests import was_handed_back
from celery_lockable.compat.types import App, Message, Task
from celery_lockable.errors import TooManyDeliveries
from celery_lockable.limits.delivery_counts import May, StartCount, count_of
from celery_lockable.limits.failure import failure
from celery_lockable.limits.protocol import Start
from celery_lockable.limits.running import Grant
from celery_lockable.model.message import fields_of, is_redelivered
from celery_lockable.model.task_class import class_option
from celery_lockable.model.verdicts import GRANTED, Ending, Room, Verdict, Wait

logger = logging.getLogger(__name__)

#: A pause of up to this many seconds is spent in the worker. For a longer one, the call may wait in Redis.
_LONG_PAUSE = 5
_LOGGED_FROM = 3


def for_message(app: App, message: Message) -> DeliveryCount | None:
    """Return the message's limit, or None unless its task is ``acks_late``: no other call returns after a start."""
    name = fields_of(message).get("task")
    task = app.tasks.get(name) if isinstance(name, str) else None
    if task is None or not task.acks_late:
        return None
    return DeliveryCount(app, message, max_deliveries_of(task))


def max_deliveries_of(task: Task) -> int | None:
    own = class_option(task, "max_deliveries")
    return runtime.settings_for(task.app).max_deliveries if own is None else values.count(own, "max_deliveries")


class DeliveryCount:
    """The limit that counts a call's starts, pauses between its repeats, and fails it after too many.

    Without ``max_deliveries`` it counts only redeliveries, so an ordinary call costs nothing.
    """

    # After the lock, which drops a copy of a call that is running.
    arrival_order = start_order = 30
    time_limit: float | None = None
    line: Hashable = None

    def __init__(self, app: App, message: Message, most: int | None) -> None:
        self._app, self._message, self._most = app, message, most
        self._count: StartCount | None = None
        self._has_started = False

    async def on_receive(self) -> Verdict:
        self._find_count()
        return GRANTED

    def _find_count(self) -> None:
        if self._most or is_redelivered(self._message):
            self._count = self._new_count()

    def _new_count(self) -> StartCount:
        return count_of(runtime.store_for(self._app), fields_of(self._message))

    async def reserve(self, start: Start) -> Verdict:
        if self._count is None:
            return GRANTED
        may, starts, seconds = await self._count.begin(
            self._most, int(not self._most and is_redelivered(self._message))
        )
        history = f"has started {starts} times, and each time was requeued or lost its worker"
        if may is May.REFUSE:
            why = history if self._most else f"has lost its worker {starts} times while it ran"
            return failure(self._app, self._message, TooManyDeliveries(f"{start.task} {why}"))
        if may is May.WAIT:
            room = Room(seconds, "repeat")
            return Wait(seconds, "a pause between repeats", room if seconds > _LONG_PAUSE else None)
        if starts >= _LOGGED_FROM:
            logger.warning("%s %s. Cancel it, or set max_deliveries, to let others go on", start.task, history)
        return GRANTED

    def commit(self, grant: Grant) -> None:
        self._has_started = True

    async def undo(self) -> None:
        if self._count:
            await self._count.undo()

    async def park(self, wait: Wait, room: Room) -> None:
        return None

    async def release(self, ending: Ending) -> None:
        if ending is Ending.DONE:
            self._find_count()  # a copy that another limit drops is never asked `on_receive`
            if self._count:
                await self._count.end()
        elif self._has_started and not self._most and was_handed_back(self._message):
            await (self._count or self._new_count()).survived(was_counted=self._count is not None)

    def suspend_renewal(self) -> None:
        pass

    def resume_renewal(self) -> None:
        pass
