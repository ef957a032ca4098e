"""Every error of this package. Each is rebuilt from its ``args``, so it survives any result serializer."""

from __future__ import annotations


class LockableError(Exception):
    """The base of every error that this package raises."""


class ConfigurationError(LockableError, ValueError):
    """A setting, an option or an argument cannot be used. Nothing was locked or sent."""


class RedisUnavailable(LockableError):
    """Redis did not answer in time, or refused the command."""


class TaskLocked(LockableError):
    """A call was rejected because the task ``task_id`` holds the lock ``key``."""

    def __init__(self, key: str, task_id: str) -> None:
        super().__init__(key, task_id)
        self.key = key
        self.task_id = task_id

    def __str__(self) -> str:
        return f"the lock {self.key!r} is held by task {self.task_id!r}"


class ArgumentsDiffer(TaskLocked):
    """Under ``lock_until="succeeded"``, a call had the key of the task ``task_id``, but other arguments."""

    def __str__(self) -> str:
        return f"{super().__str__()}, which was called with other arguments; use a new key for a new request"


class LaneFull(LockableError):
    """A call was refused because its concurrency key already has the most waiting calls allowed."""


class TooManyDeliveries(LockableError):
    """A call was failed because its worker died under it 20 times, or because it reached its ``max_deliveries``."""


class LockTimeout(LockableError):
    """A lock did not become free within the time allowed."""


class LockNotOwned(LockableError):
    """A lock was released or extended by someone who had not acquired it."""


class LockLost(LockableError):
    """A lease ran out, or Redis forgot it, while its holder was still at work."""
