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
from celery_lockable.store.semaphores import Permit, already_held, count_holders

__all__ = ["Lock", "Semaphore"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S", bound="Semaphore")

_PRUNE_EVERY = 1024


class _Permits(dict[Hashable, Permit]):
    """What one thread or greenlet holds."""

    def add(self, owner: Hashable, permit: Permit) -> None:
        self[owner] = permit
        if len(self) % _PRUNE_EVERY == 0:  # locks that are left to expire must not pile up
            for lapsed in [owner for owner, permit in self.items() if not permit.lease.valid]:
                self.pop(lapsed).abandon()


class _ThreadEnd:
    """Goes with its thread, whose permits nobody else can release. A traceback could keep the permits themselves."""

    def __init__(self, permits: _Permits) -> None:
        self._permits = permits

    def __del__(self) -> None:
        for permit in self._permits.values():
            permit.abandon()


_locals: dict[Hashable, threading.local] = {}


def _permits() -> _Permits:
    # Looked up late: a forked child holds nothing, and gevent may replace threading.local after our import.
    scope = (os.getpid(), threading.local)
    local = _locals.get(scope) or _locals.setdefault(scope, threading.local())
    if not hasattr(local, "permits"):
        local.permits = _Permits()
        local.end = _ThreadEnd(local.permits)
    permits: _Permits = local.permits
    return permits


def let_go_under(root: str) -> None:
    """Forget this thread's permits under a key prefix whose keys are being deleted."""
    permits = _permits()
    for owner in [owner for owner, permit in permits.items() if permit.lease.keys[0].startswith(root)]:
        permits.pop(owner).abandon()


class Semaphore:
    """Lets at most ``limit`` holders in at once, first come first served.

    :param lease: how long a dead holder keeps its permit; by default ``lockable_lease``.
    :param timeout: the longest wait; by default none, and 0 tries once.
    :param renew: whether to keep the permit for as long as its holder lives, or for one lease.
    :param redis: any form that ``lockable_redis`` takes.

    A permit belongs to the object and thread (or greenlet) that acquired it, so threads can share one object.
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
        """Wait for a permit, and return whether it came. ``timeout`` replaces the object's; None or -1 is none."""
        wait = self._timeout if timeout is ... else values.wait_limit(timeout, "timeout")
        if not values.flag(blocking, "blocking"):
            if timeout is not ... and 0 < wait < math.inf:
                raise ConfigurationError("acquire(blocking=False) does not wait, so it takes no timeout")
            wait = 0
        permits = _permits()
        if earlier := permits.get(self._owner):
            if earlier.lease.valid:
                raise already_held(earlier.lease)
            earlier.abandon()
        store = self._store()
        permit = Permit(store, self._kind, self._name, self._limit, self._lease or store.settings.lease, self._renew)
        if acquired := permit.acquire(wait, beside=permits.values()):
            permits.add(self._owner, permit)
        return acquired

    def release(self) -> None:
        """Raise :class:`LockNotOwned` if this thread did not acquire it, and :class:`LockLost` if it overran."""
        permit = self._permit("release")
        del _permits()[self._owner]
        try:
            held = permit.release()
        except LockableError:
            permit.report_if_overrun()
            raise
        if not held:
            raise self._lost(permit)

    def extend(self, seconds: values.Duration | None = None) -> None:
        """Hold on for ``seconds`` from now, by default one lease. It raises as :meth:`release` does."""
        length = None if seconds is None else values.seconds(seconds, "seconds", least=values.MIN_LEASE)
        permit = self._permit("extend")
        if not permit.extend(length or permit.lease.seconds):
            raise self._lost(permit)

    def locked(self) -> bool:
        """Ask Redis whether every permit is taken, by anyone."""
        return count_holders(self._store(), self._kind, self.name) >= self.limit

    def owned(self) -> bool:
        """Ask Redis whether this object and thread still hold a permit."""
        permit = _permits().get(self._owner)
        return permit is not None and permit.held()

    @property
    def fence(self) -> int | None:
        """A number above every earlier holder's, from this thread's ``acquire`` to its ``release``; else None."""
        permit = _permits().get(self._owner)
        return permit.fence if permit else None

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

    def _permit(self, action: str) -> Permit:
        permit = _permits().get(self._owner)
        if permit is None:
            raise LockNotOwned(f"cannot {action} {self._title}: this object has not acquired it in this thread")
        return permit

    def _lost(self, permit: Permit) -> LockLost:
        permit.report_lost()
        return LockLost(
            f"{self._title} was lost while it was held: its lease of {permit.lease.seconds:g} s ran out, or Redis "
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
