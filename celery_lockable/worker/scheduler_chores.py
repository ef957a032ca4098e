"""Does the chores that the scheduler hands to this worker. See ``scheduled_calls/chores.py``."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

from celery_lockable.scheduled_calls import chores
from celery_lockable.scheduler import Answer, Handed
from celery_lockable.store.failures import describe
from celery_lockable.worker.worker import Worker

logger = logging.getLogger(__name__)

#: The most chores of each kind under way. If this worker's broker or result backend is silent, others get the rest.
_MOST_AT_ONCE = 20


def _name_of(chore: Handed) -> tuple[str, str, str | None, int]:
    """Identify a chore. The call's id is not enough, as a call may get a new chore before its last one is answered."""
    return chore.kind, chore.id, chore.token, chore.copies


class SchedulerChores:
    """Publishes calls and records their endings for the scheduler. Use it from the loop.

    ``ask_for_more`` is called when Redis has chores left, and there is room for them.
    """

    def __init__(self, worker: Worker, ask_for_more: Callable[[], None]) -> None:
        self._worker, self._ask_for_more, self._has_more = worker, ask_for_more, False
        self._counts: Counter[str] = Counter()
        self._under_way: set[tuple[str, str, str | None, int]] = set()

    @property
    def room(self) -> tuple[int, int]:
        """How many more endings this worker can record, and how many more messages it can publish."""
        return _MOST_AT_ONCE - self._counts["record"], _MOST_AT_ONCE - self._counts["publish"]

    def take(self, answer: Answer) -> None:
        worker = self._worker
        self._has_more |= answer.has_chores
        for chore in answer.handed:
            if chore.kind == "start" or _name_of(chore) in self._under_way:  # a slow chore's lease has lapsed
                continue
            self._under_way.add(_name_of(chore))
            self._counts[chore.kind] += 1
            if chore.kind == "record":
                work = chores.record(worker.app, worker.store, chore, chores.clock_ahead_of(answer.now))
            else:
                work = chores.publish(worker.app, worker.store, chore, worker.publisher.producer)
            worker.conversations.run(work, partial(self._on_done, chore), retry_in_outage=True)

    def run(self, work: Awaitable[None]) -> None:
        self._worker.conversations.run(work, partial(self._log, "add a call again"), retry_in_outage=True)

    def _on_done(self, chore: Handed, error: Exception | None) -> None:
        self._under_way.discard(_name_of(chore))
        self._counts[chore.kind] -= 1
        self._log(f"{chore.kind} {chore.task}[{chore.task_id}]; a worker will try again", error)
        if self._has_more and not error and self._counts[chore.kind] <= _MOST_AT_ONCE // 2:
            self._has_more = False
            self._ask_for_more()

    def _log(self, what: str, error: Exception | None) -> None:
        if error:
            logger.warning("Could not %s. %s: %s", what, type(error).__name__, describe(error))
