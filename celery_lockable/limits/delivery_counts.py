"""A limit on how often one call may start, and how fast, when it keeps killing its worker or being requeued.

With ``max_deliveries`` every start counts. Without it only deaths do, as a task may requeue itself on purpose.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from celery_lockable import runtime, values
from celery_lockable.compat.requests import was_handed_back
from celery_lockable.compat.types import App, Message, Task
from celery_lockable.errors import TooManyDeliveries
from celery_lockable.limits.failure import failure
from celery_lockable.limits.protocol import Limit, Start
from celery_lockable.limits.running import Grant
from celery_lockable.model.message import fields_of, is_redelivered
from celery_lockable.model.task_class import class_option
from celery_lockable.model.verdicts import GRANTED, Ending, Room, Verdict, Wait
from celery_lockable.store import Store
from celery_lockable.store.commands import Command, ignore
from celery_lockable.store.lease import millis, new_token

logger = logging.getLogger(__name__)

#: Well over a Redis broker's visibility timeout, which may lie between a death and the next delivery.
_REMEMBER_SECONDS = 86400

#: RabbitMQ 4 delivers a quorum queue's message 21 times at most, so the last delivery can still record the failure.
MOST_DEATHS = 20
#: In seconds. After its third start a call pauses before each repeat, for twice as long each time.
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 20.0
#: A pause of up to this many seconds is spent in the worker. For a longer one, the call may wait in Redis.
_LONG_PAUSE = 5
_LOGGED_FROM = 3


class May(Enum):
    """What an attempt may do once its starts have been counted."""

    START = b"start"
    WAIT = b"wait"
    REFUSE = b"refuse"


class Counted(NamedTuple):
    """Redis's answer to :meth:`StartCount.begin`."""

    may: May
    #: The number of earlier starts or, if the call is refused for its deaths, the number of deaths.
    count_so_far: int
    seconds_to_wait: float


class StartCount:
    """One delivery's commands for the count of its attempt's starts. See ``delivery_counts.lua``."""

    def __init__(self, store: Store, task: str, task_id: str, attempt: str) -> None:
        self._keys = (store.keys.starts(task_id), *store.keys.repeating)
        self._lease = store.settings.lease
        self._task, self._id, self._attempt, self._token = task, task_id, attempt, new_token()

    def begin(self, most: int | None, assumed: int) -> Command[Counted]:
        """Count a start, unless there have been ``most`` starts or, if that is None, MOST_DEATHS deaths.

        ``assumed`` is the number of earlier starts if none has been counted.
        """
        inputs = {
            "token": self._token,
            "attempt": self._attempt,
            "task": self._task,
            "task_id": self._id,
            "limited": "starts" if most else "deaths",
            "most": most or MOST_DEATHS,
            "assumed": assumed,
            "first_pause_ms": millis(FIRST_PAUSE),
            "longest_pause_ms": millis(LONGEST_PAUSE),
            "remember_ms": millis(_REMEMBER_SECONDS),
        }
        arguments = [json.dumps(inputs, ensure_ascii=False)]
        return Command("deliveries/begin", self._keys, arguments, lambda it: Counted(May(it[0]), it[1], it[2] / 1000))

    def undo(self) -> Command[None]:
        return Command("deliveries/undo", self._keys, (self._token,), ignore)

    def survived(self, *, was_counted: bool) -> Command[None]:
        """Note that this start did not die. ``was_counted`` says whether :meth:`begin` was sent for it."""
        arguments = (self._token if was_counted else "uncounted", self._attempt, millis(self._lease))
        return Command("deliveries/survived", self._keys, arguments, ignore)

    def end(self) -> Command[None]:
        return Command("deliveries/end", self._keys, (self._attempt, self._id), ignore)


def count_of(store: Store, fields: Mapping[str, object]) -> StartCount:
    """Return the start count of the attempt that a message's headers describe."""
    attempt = f"{fields.get('retries') or 0}.{fields.get('replaced_task_nesting') or 0}"
    return StartCount(store, str(fields.get("task")), str(fields.get("id")), attempt)


def count_starts(store: Store, task_id: str) -> Command[int]:
    return Command("call/read", [store.keys.starts(task_id)], (), lambda it: json.loads(it)["starts"] if it else 0)


def for_message(app: App, message: Message, earlier_starts: int) -> DeliveryCount | None:
    """Return the message's limit, or None unless its task is ``acks_late``: no other call returns after a start.

    ``earlier_starts`` is how often the scheduler has handed the call to a worker that did not report it as done.
    """
    name = fields_of(message).get("task")
    task = app.tasks.get(name) if isinstance(name, str) else None
    if task is None or not task.acks_late:
        return None
    return DeliveryCount(app, message, max_deliveries_of(task), earlier_starts)


def max_deliveries_of(task: Task) -> int | None:
    own = class_option(task, "max_deliveries")
    return runtime.settings_for(task.app).max_deliveries if own is None else values.count(own, "max_deliveries")


class DeliveryCount(Limit):
    """The limit that counts a call's starts, pauses between its repeats, and fails it after too many.

    Without ``max_deliveries`` it counts only redeliveries, so an ordinary call costs nothing.
    """

    # After the lock, which drops a copy of a call that is running.
    arrival_order = start_order = 30

    def __init__(self, app: App, message: Message, most: int | None, earlier_starts: int) -> None:
        self._app, self._message, self._most, self._earlier_starts = app, message, most, earlier_starts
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
        # A worker that ends a call removes its count, even if the scheduler has taken that worker for dead.
        assumed = self._earlier_starts if self._most else int(is_redelivered(self._message))
        may, starts, seconds = await self._count.begin(self._most, assumed)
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

    async def release(self, ending: Ending) -> None:
        if ending is Ending.DONE:
            self._find_count()  # a copy that another limit drops is never asked `on_receive`
            if self._count:
                await self._count.end()
        elif self._has_started and not self._most and was_handed_back(self._message):
            await (self._count or self._new_count()).survived(was_counted=self._count is not None)
