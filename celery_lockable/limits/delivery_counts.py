"""The commands that count how often one attempt has started, and how often it has lost its worker."""

from __future__ import annotations

import json
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from celery_lockable.store import Store
from celery_lockable.store.commands import Command, ignore
from celery_lockable.store.lease import millis, new_token

#: Well over a Redis broker's visibility timeout, which may lie between a death and the next delivery.
_REMEMBER_SECONDS = 86400

#: RabbitMQ 4 delivers a quorum queue's message 21 times at most, so the last delivery can still record the failure.
MOST_DEATHS = 20
#: In seconds. After its third start a call pauses before each repeat, for twice as long each time.
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 20.0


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
        limit = ("starts", most) if most else ("deaths", MOST_DEATHS)
        times = millis(FIRST_PAUSE), millis(LONGEST_PAUSE), millis(_REMEMBER_SECONDS)
        arguments = (self._token, self._attempt, self._id, self._task, *limit, assumed, *times)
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
