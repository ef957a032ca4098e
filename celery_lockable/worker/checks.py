"""What a worker checks before it starts. It refuses to start rather than run unguarded."""

from __future__ import annotations

import logging
import os
from typing import Any

from celery_lockable import runtime
from celery_lockable.calls.options import CLASS_OPTIONS, check_task, guards_itself, is_lockable
from celery_lockable.errors import ConfigurationError
from celery_lockable.settings import Settings

logger = logging.getLogger(__name__)

_MISTAKABLE = CLASS_OPTIONS - {"lock_key", "on_locked"}  # other libraries' tasks have these two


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
    if settings.serial_queues and settings.serial_lock_timeout and not pool.uses_semaphore:
        when = " unless the task yields" if pool.is_green else ""
        logger.warning("The %s pool cannot enforce lockable_serial_lock_timeout%s; prefork can", pool_name, when)
    return True


def _check_tasks(app: Any) -> bool:
    """Return whether any task's class asks for a lock or a lane."""
    guarded = False
    for task in app.tasks.values():
        if is_lockable(task):
            check_task(task)
            guarded |= guards_itself(task)
        elif options := sorted(option for option in _MISTAKABLE if getattr(task, option, None) is not None):
            logger.warning("Task %s sets %s, which only base=LockableTask reads", task.name, ", ".join(options))
    return guarded
