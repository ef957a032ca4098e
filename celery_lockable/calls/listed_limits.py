"""Turn the objects that a task lists in ``run_limits`` into the limits of one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

from celery_lockable import values
from celery_lockable.compat.types import Task
from celery_lockable.errors import ConfigurationError
from celery_lockable.locks.rules import BaseLock, BaseReadWriteLock
from celery_lockable.model.run_limits import MAX_RUN_LIMITS, RATE, RunLimit, in_order
from celery_lockable.rate_limit import RateLimit

_LISTABLE = (BaseLock, BaseReadWriteLock, RateLimit)
#: A list may repeat a limit, so it may be longer than a call's limits are.
_LONGEST_LIST = 64 * MAX_RUN_LIMITS

NOT_IN_RATE_LIMIT = (
    "rate_limit is Celery's own option, which counts in each worker and takes text such as '10/s'; "
    "for a limit that all workers share, write base=LockableTask, run_limits=[RateLimit(...)]"
)


def is_in_rate_limit(task: Task) -> bool:
    """Whether the task has one of our limits, or a list, as Celery's ``rate_limit``. No worker can start with that."""
    given = getattr(task, "rate_limit", None)
    return bool(given) and isinstance(given, (*_LISTABLE, list, tuple))


def is_method(option: object) -> bool:
    """Whether ``run_limits`` is a method. ``callable`` cannot tell, as a lock is callable too, as a decorator."""
    return callable(option) and not isinstance(option, _LISTABLE)


def read(listed: object) -> tuple[RunLimit, ...]:
    """Check a value of ``run_limits``, and return its limits, with their names not yet filled in."""
    if listed is None:
        return ()
    items = [listed] if isinstance(listed, (str, *_LISTABLE)) or not isinstance(listed, Iterable) else listed
    limits = list(map(_read_one, islice(items, _LONGEST_LIST + 1)))
    if len(limits) > _LONGEST_LIST:
        raise ConfigurationError(f"run_limits has more than {MAX_RUN_LIMITS} limits, the most that a call can have")
    return in_order(limits)


def filled_in(limits: Iterable[RunLimit], fill: Callable[[str], str]) -> tuple[RunLimit, ...]:
    def fill_one(limit: RunLimit) -> RunLimit:
        name, cost = values.key(fill(limit.name), "a name in run_limits"), limit.cost
        if isinstance(cost, str):
            cost = values.cost(fill(cost), f"the cost {cost!r} of the rate limit {name!r}")
        return replace(limit, name=name, cost=cost)

    return in_order(map(fill_one, limits))


def _read_one(item: object) -> RunLimit:
    if isinstance(item, BaseReadWriteLock):
        raise ConfigurationError(f"run_limits needs one side of the read-write lock {item.name!r}: .read or .write")
    if not isinstance(item, (BaseLock, RateLimit)):
        raise ConfigurationError(
            f"run_limits must list Lock, RLock, Semaphore, ReadWriteLock sides or RateLimit, not {values.shown(item)}"
        )
    if options := item._options_given:
        raise ConfigurationError(
            f"{item!r} in run_limits cannot have {' or '.join(options)}: a call waits for as long as it must, in the "
            "app's own Redis, and its worker renews what it holds. To limit the wait, give the call `expires`"
        )
    if isinstance(item, RateLimit):
        return RunLimit(RATE, item.name, item.burst, item.rate, cost=item._cost)
    return RunLimit(item._wanted.kind.value, item.name, item.limit, 0, item._lease, item._reentrant)
