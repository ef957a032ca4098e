"""Tells a worker that has no guarded task when Redis has work for it all the same."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from celery_lockable import threads
from celery_lockable.scheduled_calls.migration import has_old_calls
from celery_lockable.scheduler import Scheduler
from celery_lockable.store import Store
from celery_lockable.worker.served_queues import ServedQueues


def look_out(store: Store, queues: ServedQueues, is_over: Callable[[], bool], on_work: Callable[[], object]) -> None:
    """Ask Redis three times a lease, until there is work.

    Usually a guarded message arrives first. But none comes if a queue's calls were left by a worker that has died.
    """
    while not is_over():
        had_queues = bool(queues.own_names)
        with suppress(Exception):  # an outage, most likely, which is no concern of this worker's tasks
            if store.run(Scheduler(store).needs_a_worker(queues.broker, queues.own_names)) or has_old_calls(store):
                on_work()
                return
        threads.sleep(store.settings.lease / 3 if had_queues else 1)  # a worker that is starting has none yet
