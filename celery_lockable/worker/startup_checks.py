"""What a worker checks before it starts. It refuses bad options, and logs tasks that only look guarded."""

from __future__ import annotations

import logging
import os
from typing import Any

from celery import bootsteps

from celery_lockable import runtime
from celery_lockable.calls import listed_limits
from celery_lockable.calls.class_checks import check_for_workers, task_faults, task_warnings
from celery_lockable.compat.pool import Pool
from celery_lockable.compat.types import App
from celery_lockable.errors import ConfigurationError
from celery_lockable.model.task_class import guards_itself, is_lockable
from celery_lockable.settings import Settings

logger = logging.getLogger(__name__)


class RateLimitCheck(bootsteps.Step):  # type: ignore[misc]
    """Refuses a task that has one of our limits in Celery's ``rate_limit`` option.

    It is a bootstep of the worker, as the consumer reads each ``rate_limit`` before it makes its own bootsteps.
    """

    def __init__(self, parent: Any, **kwargs: object) -> None:
        for task in filter(listed_limits.is_in_rate_limit, parent.app.tasks.values()):
            raise ConfigurationError(f"task {task.name}: {listed_limits.NOT_IN_RATE_LIMIT}")


def check_worker(app: App, pool: Pool, settings: Settings) -> bool:
    """Return whether this worker can guard tasks. Raise if it cannot, and must."""
    needed = _check_tasks(app) or bool(settings.serial_queues)
    if pool.name == "eventlet" or os.name != "posix":
        if needed:
            raise ConfigurationError(
                "celery_lockable needs a POSIX system and the prefork, threads, gevent or solo pool"
            )
        return False
    if needed:
        runtime.store_for(app)
    if settings.serial_queues and settings.serial_lock_timeout and not pool.is_prefork:
        when = " unless the task yields" if pool.is_green else ""
        logger.warning("The %s pool cannot enforce lockable_serial_lock_timeout%s; prefork can", pool.name, when)
    return True


def _check_tasks(app: App) -> bool:
    """Check each task's options, and log its faults. Return whether any task's class asks to be guarded."""
    for fault in task_faults(app):
        logger.error("%s", fault)
    for warning in task_warnings(app):
        logger.warning("%s", warning)
    tasks = list(filter(is_lockable, app.tasks.values()))
    for task in tasks:
        check_for_workers(task)
    return any(map(guards_itself, tasks))
