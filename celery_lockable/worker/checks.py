"""What a worker checks before it starts. It refuses bad options, and logs tasks that only look guarded."""

from __future__ import annotations

import logging
import os
from typing import Any

from celery_lockable import runtime
from celery_lockable.calls.audit import task_faults
from celery_lockable.calls.maps import refuse_guarded_maps
from celery_lockable.calls.options import check_task, guards_itself, is_lockable
from celery_lockable.errors import ConfigurationError
from celery_lockable.settings import Settings

logger = logging.getLogger(__name__)


def check_worker(app: Any, pool: Any, settings: Settings) -> bool:
    """Return whether this worker can guard tasks. Raise if it cannot, and must."""
    needed = _check_tasks(app) or bool(settings.serial_queues)
    pool_name = type(pool).__module__.rpartition(".")[2]
    if pool_name == "eventlet" or os.name != "posix":
        if needed:
            raise ConfigurationError(
                "celery_lockable needs a POSIX system and the prefork, threads, gevent or solo pool"
            )
        return False
    if needed:
        runtime.store_for(app)
    refuse_guarded_maps(app)
    if settings.serial_queues and settings.serial_lock_timeout and not pool.uses_semaphore:
        when = " unless the task yields" if pool.is_green else ""
        logger.warning("The %s pool cannot enforce lockable_serial_lock_timeout%s; prefork can", pool_name, when)
    return True


def _check_tasks(app: Any) -> bool:
    """Return whether any task's class asks for a lock or a lane."""
    for fault in task_faults(app):
        logger.error("%s", fault)
    tasks = list(filter(is_lockable, app.tasks.values()))
    for task in tasks:
        check_task(task)
    return any(map(guards_itself, tasks))
