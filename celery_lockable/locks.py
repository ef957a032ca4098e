"""``Lock`` and ``Semaphore``: critical sections across processes, in a task or anywhere else."""

from __future__ import annotations

import functools
import inspect
import math
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import EllipsisType
from typing import Any, ParamSpec, TypeVar

from celery_lockable import runtime, values
from celery_lockable.errors import ConfigurationError, LockableError, LockLost, LockNotOwned, LockTimeout
from celery_lockable.store import Store
from celery_lockable.store.semaphores import Claim, count_holders

__all__ = ["Lock", "Semaphore"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S", bound="Semaphore")

_PRUNE_EVERY = 1024


class _Claims(dict[Hashable, Claim]):
    """What one thread or greenlet holds."""

    def add(self, owner: Hashable, claim: Claim) -> None:
        self[owner] = claim
        if len(self) % _PRUNE_EVERY == 0:  # locks that are left to expire must not pile up
            for lapsed in [owner for owner, claim in self.items() if not claim.lease.valid]:
                self.pop(lapsed).abandon()


class _ThreadEnd:
    """Goes with its thread, whose claims nobody else can release. A traceback could keep the claims themselves."""

    def __init__(self, claims: _Claims) -> None:
        self._claims = claims

    def __del__(self) -> None:
        for claim in self._claims.values():
            claim.abandon()


_locals: dict[Hashable, threading.local] = {}


def _claims() -> _Claims:
    # Looked up late: a forked child holds nothing, and gevent may replace threading.local after our import.
    scope = (os.getpid(), threading.local)
    local = _locals.get(scope) or _locals.setdefault(scope, threading.local())
    if not hasattr(local, "claims"):
        local.claims = _Claims()
        local.end = _ThreadEnd(local.claims)
    claims: _Claims = local.claims
    return claims


def _wait_limit(timeout: values.Duration | None) -> float:
    return math.inf if timeout in (None, -1, math.inf) else values.seconds(timeout, "timeout")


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
        self.name = values.key(name, f"the name of a {self._kind}")
        self.limit = values.count(limit, "limit")
        self._lease = None if lease is None else values.seconds(lease, "lease", least=values.MIN_LEASE)
        self._timeout = _wait_limit(timeout)
        self._renew = values.flag(renew, "renew")
        self._redis = redis
        self._owner: Hashable = object()  # a field gives the same one to every object that it makes for an id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def acquire(self, blocking: bool = True, timeout: values.Duration | EllipsisType | None = ...) -> bool:
        """Wait for a place, and return whether it came. ``timeout`` replaces the object's; None or -1 is none."""
        wait = self._timeout if timeout is ... else _wait_limit(timeout)
        if not values.flag(blocking, "blocking"):
            if timeout is not ... and 0 < wait < math.inf:
                raise ConfigurationError("acquire(blocking=False) does not wait, so it takes no timeout")
            wait = 0
        claims = _claims()
        if earlier := claims.get(self._owner):
            if earlier.lease.valid:
                raise LockableError(f"this thread already holds {self._title}, which is not reentrant")
            earlier.abandon()
        store = self._store()
        claim = Claim(store, self._kind, self.name, self.limit, self._lease or store.settings.lease, self._renew)
        if acquired := claim.acquire(wait):
            claims.add(self._owner, claim)
        return acquired

    def release(self) -> None:
        """Raise :class:`LockNotOwned` if this thread did not acquire it, and :class:`LockLost` if it overran."""
        claim = self._claim("release")
        del _claims()[self._owner]
        if not claim.release():
            raise self._lost(claim)

    def extend(self, seconds: values.Duration | None = None) -> None:
        """Hold on for ``seconds`` from now, by default one lease. It raises as :meth:`release` does."""
        length = None if seconds is None else values.seconds(seconds, "seconds", least=values.MIN_LEASE)
        claim = self._claim("extend")
        if not claim.extend(length or claim.lease.seconds):
            raise self._lost(claim)

    def locked(self) -> bool:
        """Ask Redis whether every place is taken, by anyone."""
        return count_holders(self._store(), self._kind, self.name) >= self.limit

    def owned(self) -> bool:
        """Ask Redis whether this object and thread still hold a place."""
        claim = _claims().get(self._owner)
        return claim is not None and claim.held()

    @property
    def fence(self) -> int | None:
        """A number above every earlier holder's, from this thread's ``acquire`` to its ``release``; else None."""
        claim = _claims().get(self._owner)
        return claim.fence if claim else None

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
        deferred = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(test(function) for test in deferred):
            raise ConfigurationError(
                f"{self._title} cannot decorate a generator or an async function, whose body runs after the call "
                "has returned; use a with block inside it"
            )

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

    def _claim(self, action: str) -> Claim:
        claim = _claims().get(self._owner)
        if claim is None:
            raise LockNotOwned(f"cannot {action} {self._title}: this object has not acquired it in this thread")
        return claim

    def _lost(self, claim: Claim) -> LockLost:
        claim.report_lost()
        return LockLost(
            f"{self._title} was lost while it was held: its lease of {claim.lease.seconds:g} s ran out, or Redis "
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
