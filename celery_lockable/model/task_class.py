"""What a task's class asks of this package."""

from __future__ import annotations

from typing import NamedTuple, TypeGuard

from celery_lockable import values
from celery_lockable.compat.types import Task
from celery_lockable.settings import Settings

GUARDS: tuple[str, ...] = (
    "lock_period",
    "lock_until",
    "concurrency_key",
    "run_limits",
    "debounce_period",
    "concurrency_replace",
)
GUARDS += ("batch_arg", "batch_size", "batch_wait", "keep_failed")
GUARDS += ("head_start", "concurrency_on_failure", "concurrency_max_waiting")


def is_lockable(task: Task | None) -> TypeGuard[Task]:
    return getattr(task, "_lockable", False) is True


def class_option(task: Task | None, option: str) -> object:
    """The option as a LockableTask's class sets it. Any other task has none, whatever its attributes are called."""
    return getattr(task, option) if is_lockable(task) else None


class FailureRule(NamedTuple):
    """What becomes of a call that has failed for good."""

    keep_for: float = 0  #: seconds; 0 is not at all
    pauses: bool = False


_NO_RULE = FailureRule()


def failure_rule(task: Task | None, settings: Settings, senders: FailureRule = _NO_RULE) -> FailureRule:
    """Return the task's rule. If this process lacks the task, go by the ``senders`` rule."""
    if is_lockable(task):
        own = class_option(task, "keep_failed")
        keep_for = (settings.keep_failed or 0) if own is None else values.seconds(own, "keep_failed")
        return FailureRule(keep_for, pauses_on_failure(task))
    return FailureRule(senders.keep_for or settings.keep_failed or 0, senders.pauses)


def pauses_on_failure(task: Task | None) -> bool:
    given = class_option(task, "concurrency_on_failure")
    return given is not None and values.choice(given, "concurrency_on_failure", ("continue", "pause")) == "pause"


def guards_itself(task: Task) -> bool:
    """Whether a LockableTask's class asks for any guard, whatever the call says. A period of 0 asks for none."""
    return any(getattr(task, option) not in (None, 0) for option in GUARDS)
