"""Celery's test workers that serve many tests, each from a thread of this process."""

from __future__ import annotations

from time import monotonic, sleep
from typing import Any

from celery_lockable.compat.requests import count_reserved
from celery_lockable.operations.scheduler_survey import all_groups, first_waiting
from celery_lockable.store import Store
from celery_lockable.worker.bootstep import LockableStep
from celery_lockable.worker.lifecycle import State

_LONGEST_WAIT = 10
#: A call that is moving to the worker from the broker or from Redis is in neither place, so one look could miss it.
_IDLE_LOOKS, _PAUSE = 3, 0.01
#: A delivery in one of these states may stay there for hours.
_RESTING = (State.DEFERRED, State.WAITING, State.BLOCKED, State.QUARANTINED)


class SessionWorkers:
    """The running test workers, and the key prefix that all their tests use, as a worker reads its settings once."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self._consumers: dict[object, Any] = {}

    def on_started(self, worker: object, consumer: object, **_: object) -> None:
        self._consumers[worker] = consumer

    def on_stopped(self, worker: object, **_: object) -> None:
        self._consumers.pop(worker, None)

    def wait_until_idle(self, store: Store) -> None:
        """Wait for the workers to run out of work, or a test's leftover call could take its lock in the next test."""
        deadline, idle_looks = monotonic() + _LONGEST_WAIT, 0
        while self._consumers and idle_looks < _IDLE_LOOKS and monotonic() < deadline:
            sleep(_PAUSE)
            is_busy = _has_ready_calls(store) or any(map(_is_busy, list(self._consumers.values())))
            idle_looks = 0 if is_busy else idle_looks + 1


def _has_ready_calls(store: Store) -> bool:
    """Whether a call waits in Redis for nothing but a worker to take it."""
    lines = [[group] for group in all_groups(store) if group.waiting and group.has_workers]
    return any(call.state == "ready" for calls in first_waiting(store, lines, 0, 1) for call in calls)


def _is_busy(consumer: Any) -> bool:
    with consumer.app.connection_for_read() as broker:
        queues = list(consumer.task_consumer.queues)
        if any(queue(broker.default_channel).queue_declare().message_count for queue in queues):
            return True
    steps = [step for step in consumer.steps if isinstance(step, LockableStep)]
    if any(step._taker and step._taker.is_busy for step in steps):
        return True
    states = [delivery.state for step in steps for delivery in list(step._dispatcher.deliveries)]
    return count_reserved() > 0 or any(state not in _RESTING for state in states)
