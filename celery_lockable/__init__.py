"""Task locks, serial queues and ordered concurrency limits for Celery, on Redis."""

from celery_lockable.errors import (
    ConfigurationError,
    LaneFull,
    LockableError,
    LockLost,
    LockNotOwned,
    LockTimeout,
    RedisUnavailable,
    TaskLocked,
)
from celery_lockable.runtime import set_redis

__all__ = [
    "ConfigurationError",
    "LaneFull",
    "LockLost",
    "LockNotOwned",
    "LockTimeout",
    "LockableError",
    "RedisUnavailable",
    "TaskLocked",
    "set_redis",
]
