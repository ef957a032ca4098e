"""``Lock`` and ``Semaphore``: critical sections across processes, in a task or anywhere else."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import EllipsisType
from typing import Any, ParamSpec, TypeVar

from celery import Task
from celery.local import Proxy

from celery_lockable import runtime, values
from celery_lockable.errors import ConfigurationError, LockableError, LockLost, LockNotOwned, LockTimeout
from celery_lockable.store import Store
from celery_lockable.store.semaphores import Place, already_held, count_holders

__all__ = ["Lock", "Semaphore"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S", bound="Semaphore")

_PRUNE_EVERY = 1024


class _Places(dict[Hashable, Place]):
    """What one thread or greenlet holds."""

    def add(self, owner: Hashable, place: Place) -> None:
        self[owner] = place
        if len(self) % _PRUNE_EVERY == 0:  # locks that are left to expire must not pile up
            for lapsed in [owner for owner, place in self.items() if not place.lease.valid]:
                self.pop(lapsed).abandon()


class _ThreadEnd:
    """Goes with its thread, whose places nobody else can release. A traceback could keep the places themselves."""

    def __init__(self, places: _Places) -> None:
        self._places = places

    def __del__(self) -> None:
        for place in self._places.values():
            place.abandon()


_locals: dict[Hashable, threading.local] = {}


def _places() -> _Places:
    # Looked up late: a forked child holds nothing, and gevent may replace threading.local after our import.
    scope = (os.getpid(), threading.local)
    local = _locals.get(scope) or _locals.setdefault(scope, threading.local())
    if not hasattr(local, "places"):
        local.places = _Places()
        local.end = _ThreadEnd(local.places)
    places: _Places = local.places
    return places


def let_go_under(root: str) -> None:
    """Forget this thread's places under a key prefix whose keys are being deleted."""
    places = _places()
    for owner in [owner for owner, place in places.items() if place.lease.keys[0].startswith(root)]:
        places.pop(owner).abandon()


class Semaphore:
    """Lets at most ``limit`` holders in at once, first come first served.

    :param lease: how long a dead holder keeps its place; by default ``lockable_lease``.
    :param timeout: the longest wait; by default none, and 0 tries once.
    :param renew: whether to keep the place for as long as its holder lives, or for one lease.
    :param redis: any form that ``lockable_redis`` takes.

    A place belongs to the object and thread (or greenlet) that acquired it, so threads can share one object.
    """

    _kind = "semaphore"

    def __init__(
        self,
        name: str,
        limit: int,
        *,
        lease: values.Duration | None = None,
        timeout: values.Duration | None = None,
        renew: bool = True,
        redis: runtime.RedisSource | None = None,
    ) -> None:
        self._name = values.key(name, f"the name of a {self._kind}")
        self._limit = values.count(limit, "limit")
        self._lease = None if lease is None else values.seconds(lease, "lease", least=values.MIN_LEASE)
        self._timeout = values.wait_limit(timeout, "timeout")
        self._renew = values.flag(renew, "renew")
        self._redis = redis
        self._owner: Hashable = object()  # a field gives the same one to every object that it makes for an id

    @property
    def name(self) -> str:
        return self._name

    @property
    def limit(self) -> int:
        return self._limit

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def acquire(self, blocking: bool = True, timeout: values.Duration | EllipsisType | None = ...) -> bool:
        """Wait for a place, and return whether it came. ``timeout`` replaces the object's; None or -1 is none."""
        wait = self._timeout if timeout is ... else values.wait_limit(timeout, "timeout")
        if not values.flag(blocking, "blocking"):
            if timeout is not ... and 0 < wait < math.inf:
                raise ConfigurationError("acquire(blocking=False) does not wait, so it takes no timeout")
            wait = 0
        places = _places()
        if earlier := places.get(self._owner):
            if earlier.lease.valid:
                raise already_held(earlier.lease)
            earlier.abandon()
        store = self._store()
        place = Place(store, self._kind, self._name, self._limit, self._lease or store.settings.lease, self._renew)
        if acquired := place.acquire(wait, beside=places.values()):
            places.add(self._owner, place)
        return acquired

    def release(self) -> None:
        """Raise :class:`LockNotOwned` if this thread did not acquire it, and :class:`LockLost` if it overran."""
        place = self._place("release")
        del _places()[self._owner]
        try:
            held = place.release()
        except LockableError:
            place.report_if_overrun()
            raise
        if not held:
            raise self._lost(place)

    def extend(self, seconds: values.Duration | None = None) -> None:
        """Hold on for ``seconds`` from now, by default one lease. It raises as :meth:`release` does."""
        length = None if seconds is None else values.seconds(seconds, "seconds", least=values.MIN_LEASE)
        place = self._place("extend")
        if not place.extend(length or place.lease.seconds):
            raise self._lost(place)

    def locked(self) -> bool:
        """Ask Redis whether every place is taken, by anyone."""
        return count_holders(self._store(), self._kind, self.name) >= self.limit

    def owned(self) -> bool:
        """Ask Redis whether this object and thread still hold a place."""
        place = _places().get(self._owner)
        return place is not None and place.held()

    @property
    def fence(self) -> int | None:
        """A number above every earlier holder's, from this thread's ``acquire`` to its ``release``; else None."""
        place = _places().get(self._owner)
        return place.fence if place else None

    def __enter__(self: _S) -> _S:
        if not self.acquire():
            raise LockTimeout(f"{self._title} did not become free within {self._timeout:g} s")
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.release()
        else:
            with suppress(LockableError):  # the block's own error matters more, and a loss is logged
                self.release()

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        if issubclass(type(function), (Proxy, Task)):  # isinstance would evaluate a lazy task, and finalize its app
            raise ConfigurationError(
                f"{self._title} would not guard this task, as workers run the function that was registered; put "
                f"@{type(self).__name__}(...) below the task's decorator"
            )
        values.check_runs_when_called(function, f"what {self._title} decorates", "use a with block inside it")

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> _R:
            with self:
                return function(*args, **kwargs)

        return guarded

    @property
    def _title(self) -> str:
        return f"the {self._kind} {self.name!r}"

    def _store(self) -> Store:
        return runtime.store_for(runtime.current_task_app(), self._redis)

    def _place(self, action: str) -> Place:
        place = _places().get(self._owner)
        if place is None:
            raise LockNotOwned(f"cannot {action} {self._title}: this object has not acquired it in this thread")
        return place

    def _lost(self, place: Place) -> LockLost:
        place.report_lost()
        return LockLost(
            f"{self._title} was lost while it was held: its lease of {place.lease.seconds:g} s ran out, or Redis "
            "forgot it. Another holder may have run meanwhile."
        )


class Lock(Semaphore):
    """Lets one holder in at a time. It takes the options of :class:`Semaphore`, and has its own names."""

    _kind = "lock"

    def __init__(
        self,
        name: str,
        *,
        lease: values.Duration | None = None,
        timeout: values.Duration | None = None,
        renew: bool = True,
        redis: runtime.RedisSource | None = None,
    ) -> None:
        super().__init__(name, 1, lease=lease, timeout=timeout, renew=renew, redis=redis)
