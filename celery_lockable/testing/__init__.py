"""pytest fixtures for your own tests. Opt in with ``pytest_plugins = ["celery_lockable.testing"]``."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from uuid import uuid4

import pytest

from celery_lockable import locks, runtime, values
from celery_lockable.calls.options import CallOptions, check_task
from celery_lockable.compat.types import Task
from celery_lockable.errors import ConfigurationError, TaskLocked
from celery_lockable.locks.base import BaseLock
from celery_lockable.locks.rate import RateLimit
from celery_lockable.model.task_class import is_lockable
from celery_lockable.store import Store
from celery_lockable.store.failures import translating_errors
from celery_lockable.store.lease import new_token, process_name
from celery_lockable.store.rates import RateLine
from celery_lockable.store.scan import pages, scan
from celery_lockable.store.semaphores import PermitRequest
from celery_lockable.store.task_locks import Claim, ClaimState, TaskLock

__all__ = ["hold_limit", "hold_lock", "isolated_locks", "lockable_redis"]

_URL_VARIABLE = "LOCKABLE_TEST_REDIS"


class HeldLock:
    """A task lock that a made-up call holds. As a context manager it is released on exit."""

    def __init__(self, store: Store, key: str, task_name: str) -> None:
        self.key = key
        #: The id that a duplicate's result gets.
        self.task_id = str(uuid4())
        self._store, self._lock = store, TaskLock(store, key)
        self._claim = claim = Claim(new_token(), self.task_id, task_name, "finished")
        if holder := store.run(
            self._lock.admit(claim, ClaimState.QUEUED, store.settings.queued_period, process_name())
        ):
            raise TaskLocked(key, holder.task_id)

    def release(self) -> None:
        self._store.run(self._lock.withdraw(self._claim))

    def __enter__(self) -> HeldLock:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


class HeldLimit:
    """A lock or semaphore with no permit left, or a rate that backs off. As a context manager it is freed on exit."""

    def __init__(self, store: Store, limit: BaseLock | RateLimit) -> None:
        self._store, seconds = store, store.settings.queued_period
        self._releases: list[Callable[[], Awaitable[bool]]] = []
        if isinstance(limit, RateLimit):
            line = RateLine(store, limit.name)
            store.run(line.back_off(seconds))
            self._releases.append(line.end_back_off)
            return
        for _ in range(1 if limit._wanted.kind.is_side else limit.limit):
            request = PermitRequest(store, limit._wanted, new_token(), seconds)
            if store.run(request.take_if_free()):
                self._releases.append(request.give_up)

    def release(self) -> None:
        while self._releases:
            self._store.run(self._releases.pop()())

    def __enter__(self) -> HeldLimit:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


@pytest.fixture(scope="session")
def lockable_redis() -> runtime.RedisSource:
    """The Redis of tests: the URL in LOCKABLE_TEST_REDIS, or fakeredis. Override it to name another.

    It is never the application's own, which may be production's.
    """
    if url := os.environ.get(_URL_VARIABLE, "").strip():
        return url
    try:
        import fakeredis
        import lupa  # type: ignore[import-untyped]  # noqa: F401
    except ImportError:
        raise ConfigurationError(
            f"the tests have no Redis: install fakeredis[lua], set {_URL_VARIABLE} to a URL, "
            "or override the fixture lockable_redis"
        ) from None
    return fakeredis.FakeRedis(server=fakeredis.FakeServer())


@pytest.fixture
def isolated_locks(lockable_redis: runtime.RedisSource) -> Iterator[str]:
    """Put every app of this process on ``lockable_redis``, under a new key prefix, which is the fixture's value."""
    prefix = f"lockable-test-{new_token()}"
    with ExitStack() as stack:
        runtime.override(lambda settings: replace(settings, redis=lockable_redis, key_prefix=prefix, enabled=True))
        stack.callback(runtime.override, None)
        stack.callback(_clean_up, runtime.store_for())
        yield prefix


@pytest.fixture
def hold_lock(isolated_locks: str) -> Callable[..., HeldLock]:
    """``hold_lock(task, *args, **kwargs)`` holds that call's lock, and ``hold_lock("key")`` a ``lock_key``."""

    def hold(task: Task | str, /, *args: object, **kwargs: object) -> HeldLock:
        if isinstance(task, str) and not (args or kwargs):
            return HeldLock(runtime.store_for(), values.key(task, "the key"), "hold_lock")
        if isinstance(task, str) or not is_lockable(task):
            raise ConfigurationError(f"hold_lock takes a LockableTask and its arguments, or a key alone, not {task!r}")
        check_task(task)
        key = CallOptions(task.name, task, args, kwargs, {}).lock_key()
        return HeldLock(runtime.store_for(task.app), key, task.name)

    return hold


@pytest.fixture
def hold_limit(isolated_locks: str) -> Callable[[BaseLock | RateLimit], HeldLimit]:
    """``hold_limit(Semaphore("queries", 6))`` takes all its permits, and ``hold_limit(a RateLimit)`` stops that."""

    def hold(limit: BaseLock | RateLimit, /) -> HeldLimit:
        if not isinstance(limit, (BaseLock, RateLimit)):
            raise ConfigurationError(f"hold_limit takes what run_limits lists, not {values.shown(limit)}")
        return HeldLimit(runtime.store_for(), limit)

    return hold


def _clean_up(store: Store) -> None:
    locks.let_go_under(store.keys.root)
    for page in pages(scan(store.server, store.keys.root)):
        with translating_errors():
            store.server.client.delete(*page)
