import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_lockable import set_redis
from celery_lockable.store.connections import Link
from tests.support.forks import Forks
from tests.support.site import Site


def pytest_pyfunc_call(pyfuncitem):
    """Run an async test in a loop of its own."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
        return True


@pytest.fixture
def server(redis_server):
    """The default Redis, with no Celery app."""
    set_redis(redis_server.url)
    return redis_server


@pytest.fixture
def site(redis_server, tmp_path):
    site = Site(tmp_path, broker_url=redis_server.url, result_backend=redis_server.url, lockable_lease=30)
    site.app.set_current()
    yield site
    site.teardown()


@pytest.fixture
def forks():
    with Forks() as forks:
        yield forks


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def round_trips(monkeypatch):
    """The commands of each round trip that the test made. Another thread may be renewing an earlier test's lease."""
    made, ask, caller = [], Link.ask, threading.get_ident()

    def counted(link, commands, *key):
        if threading.get_ident() == caller:
            made.append(commands)
        return ask(link, commands, *key)

    monkeypatch.setattr(Link, "ask", counted)
    return made
