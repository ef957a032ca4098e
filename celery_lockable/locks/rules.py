"""The options and the rules that the synchronous and the asyncio locks share."""

from __future__ import annotations

import math
from asyncio import CancelledError
from collections.abc import Hashable
from types import EllipsisType
from typing import ClassVar, Generic, TypeVar

from celery import Task
from celery.local import Proxy

from celery_lockable import runtime, values
from celery_lockable.errors import ConfigurationError, LockableError, LockNotOwned, LockTimeout
from celery_lockable.locks.holdings import Holdings, full_name
from celery_lockable.locks.permit import Permit
from celery_lockable.locks.semaphores import Kind, PermitRequest, Wanted, new_waiter_token
from celery_lockable.locks.waiting import Waiter
from celery_lockable.store import Store

Timeout = values.Duration | EllipsisType | None


def seconds_to_wait(default: float, blocking: bool, timeout: Timeout) -> float:
    """How long an ``acquire`` with these arguments may wait. ``default`` is the object's own timeout."""
    wait = default if timeout is ... else values.wait_limit(timeout, "timeout")
    if blocking is True or values.flag(blocking, "blocking"):
        return wait
    if timeout is not ... and 0 < wait < math.inf:
        raise ConfigurationError("acquire(blocking=False) does not wait, so it takes no timeout")
    return 0


class BaseLock:
    """The logic of every lock and semaphore. A subclass says how to wait, and passes in the caller's holdings."""

    _waiter: ClassVar[type[Waiter]]
    _kind = Kind.SEMAPHORE
    _reentrant = False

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
        name = values.key(name, f"the name of a {self._kind.noun}")
        self._wanted = Wanted(self._kind, name, values.count(limit, "limit"))
        self._title = f"the {self._kind.noun} {name!r}"
        self._lease = None if lease is None else values.seconds(lease, "lease", least=values.MIN_LEASE)
        self._timeout = values.wait_limit(timeout, "timeout")
        self._renew = values.flag(renew, "renew")
        self._redis = redis
        self._identity: Hashable = object()

    @property
    def name(self) -> str:
        return self._wanted.name

    @property
    def limit(self) -> int:
        return self._wanted.limit

    @property
    def fence(self) -> int | None:
        """A number above every earlier holder's, from the caller's ``acquire`` to its ``release``; else None."""
        permit = self._find(self._holdings())
        return permit.fence if permit else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @property
    def _options_given(self) -> tuple[str, ...]:
        """Which of ``timeout``, ``renew`` and ``redis`` differ from their defaults."""
        given = {"timeout": self._timeout != math.inf, "renew": not self._renew, "redis": self._redis is not None}
        return tuple(option for option in given if given[option])

    def _identify_as(self, identity: Hashable) -> None:
        """Set this object's identity. Objects with the same identity can each release what another acquired."""
        self._identity = identity

    def _holdings(self) -> Holdings:
        """What the calling thread or task holds."""
        raise NotImplementedError

    def _store(self) -> Store:
        return runtime.store_for(runtime.current_task_app(), self._redis)

    def _key(self) -> Hashable:
        """The key of this object's permit in its owner's holdings."""
        return full_name(self._store(), self._wanted) if self._reentrant else self._identity

    def _earlier(self, holdings: Holdings, key: Hashable) -> Permit | None:
        """The permit that the caller has through this object. In a read-write lock it may be for the other side."""
        return holdings.get(key) or self._from_worker(holdings)

    def _from_worker(self, holdings: Holdings) -> Permit | None:
        return holdings.from_worker.get(full_name(self._store(), self._wanted)) if holdings.from_worker else None

    def _find(self, holdings: Holdings) -> Permit | None:
        permit = self._earlier(holdings, self._key())
        return permit if permit and permit.wanted.kind is self._kind else None

    def _own(self, holdings: Holdings, action: str) -> Permit:
        """Return the caller's permit, or raise LockNotOwned."""
        if permit := self._find(holdings):
            return permit
        owner, advice = self._waiter.owner, self._waiter.advice_on_owners
        raise LockNotOwned(f"cannot {action} {self._title}: this object has not acquired it in this {owner}. {advice}")

    async def _acquire(self, holdings: Holdings, blocking: bool, timeout: Timeout) -> bool:
        wait = seconds_to_wait(self._timeout, blocking, timeout)
        key = self._key()
        if earlier := self._earlier(holdings, key):
            if self._reentrant and earlier.reentrant:
                if not earlier.is_valid:
                    raise earlier.report_lost()
                earlier.depth += 1
                return True
            if earlier.is_valid or earlier.is_the_workers:
                raise earlier.already_held(self._waiter.owner, self._wanted)
            earlier.abandon()
        store = self._store()
        seconds = self._lease or store.settings.lease
        permit = Permit(store, self._wanted, new_waiter_token(), seconds, self._renew, self._reentrant)
        permit.owner_is_alive = holdings.owner_is_alive
        if not await permit.acquire(self._waiter(), wait, beside=holdings.values()):
            return False
        if (earlier := holdings.get(key)) and earlier.is_valid:  # its task began two acquires at once
            await permit.release(self._waiter())
            raise earlier.already_held(self._waiter.owner, self._wanted)
        holdings.add(key, permit)
        return True

    async def _release(self, holdings: Holdings) -> None:
        permit = self._own(holdings, "release")
        if permit.depth > 1 and self._reentrant:
            permit.depth -= 1
            held = permit.is_valid
        elif permit.is_the_workers:
            raise LockNotOwned(f"cannot release {self._title}: the worker holds it until the task ends")
        else:
            del holdings[self._key()]
            try:
                held = await permit.release(self._waiter())
            except (LockableError, CancelledError):
                if not permit.is_valid:  # a frozen process can get here before its renewer wakes
                    permit.report_lost()
                raise
        if not held:
            raise permit.report_lost()

    async def _extend(self, holdings: Holdings, seconds: values.Duration | None) -> None:
        length = None if seconds is None else values.seconds(seconds, "seconds", least=values.MIN_LEASE)
        permit = self._own(holdings, "extend")
        if not await permit.extend(self._waiter(), length or permit.lease.seconds):
            raise permit.report_lost()

    async def _locked(self) -> bool:
        store = self._store()
        return await self._waiter().run(store, PermitRequest(store, self._wanted, "", 0).is_full())

    async def _owned(self, holdings: Holdings) -> bool:
        permit = self._find(holdings)
        return permit is not None and await permit.is_held(self._waiter())

    def _timed_out(self) -> LockTimeout:
        return LockTimeout(f"{self._title} did not become free within {self._timeout:g} s")

    def _refuse_task(self, function: object) -> None:
        if issubclass(type(function), (Proxy, Task)):  # isinstance would evaluate a lazy task, and finalize its app
            raise ConfigurationError(
                f"{self._title} would not guard this task, as workers run the function that was registered; put "
                f"@{type(self).__name__}(...) below the task's decorator"
            )


class FixedLimit(BaseLock):
    """The base of the locks that take no ``limit``: it is 1, or the largest possible for readers."""

    _kind = Kind.LOCK

    def __init__(
        self,
        name: str,
        *,
        lease: values.Duration | None = None,
        timeout: values.Duration | None = None,
        renew: bool = True,
        redis: runtime.RedisSource | None = None,
    ) -> None:
        limit = values.MAX_COUNT if self._kind is Kind.READ else 1
        BaseLock.__init__(self, name, limit, lease=lease, timeout=timeout, renew=renew, redis=redis)


_Side = TypeVar("_Side", bound=FixedLimit)


class BaseReadWriteLock(Generic[_Side]):
    """A read lock and a write lock with one name. A subclass gives their classes in ``_sides``."""

    _sides: tuple[type[_Side], type[_Side]]

    def __init__(
        self,
        name: str,
        *,
        lease: values.Duration | None = None,
        timeout: values.Duration | None = None,
        renew: bool = True,
        redis: runtime.RedisSource | None = None,
    ) -> None:
        name, self._redis = values.key(name, "the name of a read-write lock"), redis
        self._read, self._write = (
            side(name, lease=lease, timeout=timeout, renew=renew, redis=redis) for side in self._sides
        )
        self._identify_as(object())

    @property
    def name(self) -> str:
        return self._read.name

    @property
    def read(self) -> _Side:
        """The lock for readers, who hold it side by side."""
        return self._read

    @property
    def write(self) -> _Side:
        """The lock for a writer, who holds it alone."""
        return self._write

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def _identify_as(self, identity: Hashable) -> None:
        """Give both sides one identity, which is how each notices that its caller holds the other."""
        self._read._identify_as(identity)
        self._write._identify_as(identity)
