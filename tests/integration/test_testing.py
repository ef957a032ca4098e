"""The fixtures for users' tests, in a pytest run of a user's own."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.processes import free_port
from tests.support.site import ROOT

PROJECT = """
import os
from celery import Celery
from celery_lockable import LockableTask

def make_app():
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.update(task_always_eager=True, lockable_enabled=False, lockable_redis=os.environ["PRODUCTION"])
    return app

app = make_app()

@app.task(base=LockableTask, lock_period=60)
def refresh(user_id, full=False):
    return user_id
"""

TESTS = """
import pytest
from celery_lockable import ConfigurationError, Lock, LockableTask, TaskLocked, operations
from celery_lockable import RateLimit, ReadWriteLock, Semaphore
from celery_lockable.objects import Counter
from proj.tasks import app, make_app, refresh

counter, left_held = Counter("a"), Lock("a")

@pytest.mark.parametrize("attempt", range(2))
def test_each_test_starts_clean(isolated_locks, attempt):
    assert [refresh.delay(1).duplicate for _ in range(2)] == [False, True]
    assert left_held.acquire(timeout=0) and counter.increment() == 1
    assert len(list(operations.list_locks(app))) == 2

def test_an_app_made_later_is_isolated(hold_lock):
    @make_app().task(base=LockableTask, lock_until="finished", shared=False)
    def task():
        return 1

    with hold_lock(task):
        assert task.delay().duplicate
    assert task.delay().get() == 1

def test_an_eager_duplicate_gets_a_stored_result(isolated_locks):
    app = make_app()
    app.conf.update(result_backend="cache+memory://", task_store_eager_result=True)

    @app.task(base=LockableTask, lock_period=60, shared=False)
    def answer():
        return 42

    _, second = answer.delay(), answer.delay()
    assert second.duplicate and second.get(timeout=5) == 42

def test_arguments_and_keys(hold_lock):
    held = hold_lock(refresh, user_id=1)
    assert refresh.delay(1, False).id == held.task_id and not refresh.is_locked(2)
    with pytest.raises(TaskLocked):
        hold_lock(held.key)
    hold_lock("own")
    assert refresh.apply_async((3,), lock_key="own").duplicate
    with pytest.raises(ConfigurationError, match="takes a LockableTask"):
        hold_lock(refresh.s(1))

def test_a_held_limit_has_no_room_until_it_is_released(hold_limit):
    for limit in (Semaphore("s", 3), ReadWriteLock("r").write, RateLimit("api", 100)):
        with hold_limit(limit):
            assert not limit.acquire(timeout=0)
        assert limit.acquire(timeout=0)
    with hold_limit(ReadWriteLock("read").read):
        assert not ReadWriteLock("read").write.acquire(timeout=0)
    with pytest.raises(ConfigurationError, match="what run_limits lists"):
        hold_limit("s")

def test_without_a_fixture_the_apps_own_settings_are_back():
    assert [refresh.delay(1).duplicate for _ in range(2)] == [False, False]
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(conftest="", **env):
        manual = re.findall(r"```python\n(# test_refresh.py\n.*?)```", (ROOT / "docs/testing.md").read_text(), re.S)
        files = {"conftest.py": f'pytest_plugins = ["celery_lockable.testing"]\n{conftest}', "pytest.ini": ""}
        files |= {"proj/tasks.py": PROJECT, "test_own.py": TESTS, "test_refresh.py": manual[0]}
        (tmp_path / "proj").mkdir()
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        base = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTHONDONTWRITEBYTECODE": ""}
        base |= {"LOCKABLE_TEST_REDIS": "", "PRODUCTION": f"redis://127.0.0.1:{free_port()}"}
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--assert=plain"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | base | env, capture_output=True, text=True).stdout

    return run


def test_the_fixtures_work_on_fakeredis(run_pytest):
    output = run_pytest()
    assert "\n9 passed" in output, output


def test_the_fixtures_work_on_a_real_redis_and_delete_only_their_own_keys(run_pytest, redis_server):
    redis_server.redis.set("lockable:v1:value:theirs", 1)
    output = run_pytest(LOCKABLE_TEST_REDIS=redis_server.url)
    assert "\n9 passed" in output, output
    assert "cmdstat_evalsha" in redis_server.redis.info("commandstats")
    assert redis_server.redis.keys() == [b"lockable:v1:value:theirs"]


def test_without_any_redis_the_error_says_what_to_do(run_pytest):
    output = run_pytest("import sys; sys.modules['fakeredis'] = None")
    assert "install fakeredis[lua], set LOCKABLE_TEST_REDIS" in output and "8 errors" in output, output
