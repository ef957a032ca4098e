"""pytest fixtures for your own tests. Opt in with ``pytest_plugins = ["celery_lockable.testing"]``."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import Mock

import pytest
from celery import Celery
from celery.contrib.testing.worker import test_worker_started, test_worker_stopped

from celery_lockable import locks, runtime, values
from celery_lockable.calls.class_checks import check_task
from celery_lockable.calls.options import CallOptions
from celery_lockable.compat.types import Task
from celery_lockable.errors import ConfigurationError
from celery_lockable.limits.running import override_lease
from celery_lockable.locks.rules import BaseLock
from celery_lockable.model.task_class import is_lockable
from celery_lockable.operations.queue_info import read_paused, write_paused
from celery_lockable.rate_limit import RateLimit
from celery_lockable.store import Store
from celery_lockable.store.failures import translating_errors
from celery_lockable.store.lease import new_token
from celery_lockable.store.scan import pages, scan
from celery_lockable.testing.fakes import FakeLease, HeldLimit, HeldLock, real_or_eager
from celery_lockable.testing.workers import SessionWorkers

__all__ = ["fake_lease", "hold_limit", "hold_lock", "isolated_locks", "lockable_redis", "lockable_worker_settings"]

_URL_VARIABLE = "LOCKABLE_TEST_REDIS"
_SESSION_WORKERS = pytest.StashKey[SessionWorkers]()


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        try:
            _prepare_worker(fixturedef, request)
        except (Exception, pytest.skip.Exception) as error:
            # Let the worker's fixture raise it. After an error in a hook, pytest cannot set that fixture up again.
            patch.setattr(fixturedef, "func", Mock(side_effect=error))
        yield


def _prepare_worker(fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> None:
    """Give Celery's test workers the tests' Redis and prefix before they start, whatever the order of the fixtures."""
    if fixturedef.argname == "celery_worker" and "isolated_locks" in request.fixturenames:
        request.getfixturevalue("isolated_locks")
    elif fixturedef.argname == "celery_session_worker" and "celery_session_app" in fixturedef.argnames:
        app, both = request.getfixturevalue("celery_session_app"), {"celery_session_worker", "isolated_locks"}
        is_wanted = any(both.issubset(getattr(test, "fixturenames", ())) for test in request.session.items)
        # A worker on a real broker may share its locks with other programs, so it keeps its Redis unless a test asks.
        if is_wanted or app.connection_for_read().transport.driver_type == "memory":
            app.conf.update(request.getfixturevalue("lockable_worker_settings"))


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


@pytest.fixture(scope="session")
def lockable_worker_settings(
    lockable_redis: runtime.RedisSource, pytestconfig: pytest.Config
) -> Iterator[dict[str, object]]:
    """The settings for a worker that serves many tests. From now on, ``isolated_locks`` uses their key prefix."""
    workers = pytestconfig.stash[_SESSION_WORKERS] = SessionWorkers(_new_prefix())
    test_worker_started.connect(workers.on_started)
    test_worker_stopped.connect(workers.on_stopped)
    yield {"lockable_redis": lockable_redis, "lockable_key_prefix": workers.prefix, "lockable_enabled": True}
    del pytestconfig.stash[_SESSION_WORKERS]
    with _isolated(lockable_redis, workers.prefix) as store:
        _delete_keys(store)


@pytest.fixture
def isolated_locks(lockable_redis: runtime.RedisSource, pytestconfig: pytest.Config) -> Iterator[str]:
    """Put every app of this process on ``lockable_redis``, under a clean key prefix, which is the fixture's value."""
    workers = pytestconfig.stash.get(_SESSION_WORKERS, None)
    prefix = workers.prefix if workers else _new_prefix()
    with _isolated(lockable_redis, prefix) as store:
        yield prefix
        locks.let_go_under(store.keys.root)
        if workers:
            for queue in read_paused(store):
                write_paused(store, queue, False)
            workers.wait_until_idle(store)
        # A worker that lives on must keep its lease on the serial queues.
        _delete_keys(store, but=store.keys.serial if workers else ())


@pytest.fixture
def fake_lease(isolated_locks: str) -> FakeLease:
    """What ``current_lease()`` returns during this test. Set its ``fence``, or call ``lose()``."""
    lease = FakeLease()
    override_lease(lambda real: lease)
    return lease


@pytest.fixture
def hold_lock(isolated_locks: str) -> Callable[..., HeldLock]:
    """``hold_lock(task, *args, **kwargs)`` holds that call's lock, and ``hold_lock("key")`` a ``lock_key``."""

    def hold(task: Task | str, /, *args: object, **kwargs: object) -> HeldLock:
        if isinstance(task, str) and not (args or kwargs):
            return HeldLock(runtime.store_for(), values.key(task, "the key"), "hold_lock")
        if isinstance(task, str) or not is_lockable(task):
            raise ConfigurationError(f"hold_lock takes a LockableTask and its arguments, or a key alone, not {task!r}")
        check_task(task)
        options = CallOptions(task.name, task, args, kwargs, {})
        digest = options.digest() if options.locks_until_success else ""
        return HeldLock(runtime.store_for(task.app), options.lock_key(), task.name, digest)

    return hold


@pytest.fixture
def hold_limit(isolated_locks: str) -> Callable[[BaseLock | RateLimit], HeldLimit]:
    """Hold a run limit: ``hold_limit(Semaphore("queries", 6))`` takes all its permits, and a RateLimit is stopped."""

    def hold(limit: BaseLock | RateLimit, /) -> HeldLimit:
        if not isinstance(limit, (BaseLock, RateLimit)):
            raise ConfigurationError(f"hold_limit takes what run_limits lists, not {values.shown(limit)}")
        return HeldLimit(runtime.store_for(), limit)

    return hold


def _new_prefix() -> str:
    return f"lockable-test-{new_token()}"


@contextmanager
def _isolated(redis: runtime.RedisSource, prefix: str) -> Iterator[Store]:
    runtime.override(lambda settings: replace(settings, redis=redis, key_prefix=prefix, enabled=True))
    override_lease(real_or_eager)
    try:
        yield runtime.store_for(Celery(set_as_current=False))  # the test may have no current app
    finally:
        override_lease(None)
        runtime.override(None)


def _delete_keys(store: Store, but: Collection[str] = ()) -> None:
    for page in pages(key for key in scan(store.server, store.keys.root) if key not in but):
        with translating_errors():
            store.server.client.delete(*page)
