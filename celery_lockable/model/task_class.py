"""What a task's class asks of this package."""

from __future__ import annotations

from typing import TypeGuard

from celery_lockable.compat.types import Task

GUARDS = ("lock_period", "lock_until", "concurrency_key", "run_limits", "debounce_period", "concurrency_replace")


def is_lockable(task: Task | None) -> TypeGuard[Task]:
    return getattr(task, "_lockable", False) is True


def class_option(task: Task | None, option: str) -> object:
    """The option as a LockableTask's class sets it. Any other task has none, whatever its attributes are called."""
    return getattr(task, option) if is_lockable(task) else None


def guards_itself(task: Task) -> bool:
    """Whether a LockableTask's class asks for any guard, whatever the call says. A period of 0 asks for none."""
    return any(getattr(task, option) not in (None, 0) for option in GUARDS)
