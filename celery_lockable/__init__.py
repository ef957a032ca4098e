"""Task locks, serial queues and ordered concurrency limits for Celery, on Redis."""

from celery import signals as _celery_signals

from celery_lockable import aio, signals
from celery_lockable.calls.cancel import cancel_first as _cancel_first
from celery_lockable.calls.unread_options import carry_options as _carry_options
from celery_lockable.compat.consumer import note_options as _note_options
from celery_lockable.compat.hooks import before_revoke as _before_revoke
from celery_lockable.compat.hooks import hide_in_reports as _hide_in_reports
from celery_lockable.decorator import lockable_task
from celery_lockable.errors import (
    ArgumentsDiffer,
    ConfigurationError,
    LaneFull,
    LockableError,
    LockLost,
    LockNotOwned,
    LockTimeout,
    RedisUnavailable,
    TaskLocked,
    TooManyDeliveries,
)
from celery_lockable.limits.running import current_lease
from celery_lockable.locks import Lock, ReadWriteLock, RLock, Semaphore
from celery_lockable.outcome import Conflict
from celery_lockable.rate_limit import RateLimit
from celery_lockable.runtime import set_redis
from celery_lockable.task import LockableTask, send_task
from celery_lockable.worker import add_step as _add_step

__all__ = [
    "ArgumentsDiffer",
    "ConfigurationError",
    "Conflict",
    "LaneFull",
    "Lock",
    "LockLost",
    "LockNotOwned",
    "LockTimeout",
    "LockableError",
    "LockableTask",
    "RLock",
    "RateLimit",
    "ReadWriteLock",
    "RedisUnavailable",
    "Semaphore",
    "TaskLocked",
    "TooManyDeliveries",
    "aio",
    "current_lease",
    "lockable_task",
    "send_task",
    "set_redis",
    "signals",
]

_hide_in_reports()
_before_revoke(_cancel_first)
_celery_signals.before_task_publish.connect(_carry_options)
_celery_signals.celeryd_init.connect(_note_options)
_celery_signals.worker_init.connect(_add_step)
