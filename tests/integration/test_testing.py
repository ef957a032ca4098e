"""The fixtures for users' tests, in a pytest run of a user's own."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.matrix import repeat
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
from functools import partial
import pytest
from celery_lockable import ConfigurationError, Lock, LockableTask, LockLost, TaskLocked, current_lease, operations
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

def test_an_eager_run_has_a_lease_where_a_worker_would_give_one(isolated_locks):
    app = make_app()
    app.conf.update(lockable_serial_queues=["ledger"], task_routes={"serial": {"queue": "ledger"}})

    def fence():
        if lease := current_lease():
            lease.check()
            assert current_lease().fence == lease.fence
            return lease.fence

    guards = {"concurrency_key": "k", "lock_until": "finished", "debounce_period": 1, "run_limits": [Lock("l")]}
    define = partial(app.task, shared=False)
    tasks = [define(name=name, base=LockableTask, **{name: value})(fence) for name, value in guards.items()]
    for task in (*tasks, define(name="serial")(fence)):
        assert task.delay().get() < task.delay().get() < task.apply().get()
        assert task() is None
    assert define(name="plain")(fence).delay().get() is None and current_lease() is None

def test_a_fake_lease_takes_the_place_of_a_real_one_and_can_be_lost_midway(fake_lease):
    @make_app().task(base=LockableTask, lock_until="finished", shared=False)
    def task():
        current_lease().check()
        fake_lease.lose()
        with pytest.raises(LockLost):
            current_lease().check()
        return current_lease().fence

    assert task.delay().get() == fake_lease.fence and current_lease() is fake_lease

def test_without_a_fixture_the_apps_own_settings_are_back():
    assert [refresh.delay(1).duplicate for _ in range(2)] == [False, False]
    assert current_lease() is None
"""

WORKER_TASKS = """
import time
from celery.exceptions import Reject
from celery_lockable import RateLimit, Semaphore, current_lease

app.conf.update(lockable_serial_queues=["ledger"], task_routes={"serial": {"queue": "ledger"}}, lockable_lease=6)
runs = []

def work(label, seconds=0):
    time.sleep(seconds)
    current_lease().check()
    runs.append(label)
    if label == "requeue" and runs.count(label) == 1:
        raise Reject(requeue=True)
    return label

guards = {
    "finished": {"lock_until": "finished"},
    "laned": {"concurrency_key": "k"},
    "debounced": {"debounce_period": 0.5, "debounce_key": "k"},
    "limited": {"run_limits": [Semaphore("s", 1), RateLimit("r", "100/s")]},
}
tasks = {name: app.task(name=name, base=LockableTask, **options)(work) for name, options in guards.items()}
tasks["serial"] = app.task(name="serial", acks_late=True)(work)
"""

WORKER_TESTS = """
import pytest
from celery_lockable import Semaphore, operations
from proj.tasks import app, runs, tasks

pytestmark = pytest.mark.usefixtures("celery_session_worker")

def get(result):
    return result.get(timeout=30, interval=0.01)

@pytest.fixture(autouse=True)
def no_errors(caplog):
    runs.clear()
    yield
    records = [record for when in ("setup", "call", "teardown") for record in caplog.get_records(when)]
    assert not [it.getMessage() for it in records if it.name.startswith("celery_lockable") and it.levelname == "ERROR"]

def test_the_first_test_need_not_ask_for_isolation():
    assert get(tasks["finished"].delay("first")) == "first"

@pytest.mark.parametrize("name", [*tasks, *tasks])
def test_each_guard_gives_a_lease_that_holds(isolated_locks, name):
    assert get(tasks[name].delay(name)) == name

@pytest.mark.parametrize("attempt", range(2))
def test_calls_that_a_test_leaves_behind_do_not_reach_the_next(isolated_locks, attempt):
    assert not list(operations.list_locks(app)) and not operations.lanes(app).count and not runs
    assert not tasks["finished"].delay("left", 0.2).duplicate
    operations.pause(app, "ledger")
    for name in ("laned", "laned", "serial"):
        tasks[name].delay("left")

def test_a_serial_queue_keeps_its_order(isolated_locks):
    later = tasks["serial"].apply_async(("later",), countdown=1)
    tasks["serial"].apply_async(("tomorrow",), countdown=86400)
    results = [tasks["serial"].apply_async((label,), compression="zlib") for label in (1, "requeue", 2)]
    assert [get(result) for result in (*results, later)] == [1, "requeue", 2, "later"]
    assert [label for label in runs if label != "later"] == [1, "requeue", "requeue", 2]

def test_holds_reach_the_worker(hold_lock, hold_limit):
    with hold_lock(tasks["finished"], 1):
        assert tasks["finished"].delay(1).duplicate
    with hold_limit(Semaphore("s", 1)):
        waiting = tasks["limited"].delay("waited")
        assert get(tasks["laned"].delay("passed")) == "passed" and runs == ["passed"]
    assert get(waiting) == "waited"
"""

SHARED_TASK_TESTS = """
import pytest
from celery import shared_task
from celery_lockable import LockableTask, current_lease

@pytest.fixture(scope="session")
def celery_config():
    return {"broker_transport_options": {"polling_interval": 0.01}}

@shared_task(base=LockableTask, lock_until="finished", lock_period=60)
def guarded():
    current_lease().check()
    return 1

@pytest.mark.parametrize("attempt", range(2))
def test_it(WORKER, isolated_locks, attempt):
    assert guarded.delay().get(timeout=30, interval=0.01) == 1
"""

OWN_WORKER = """
from celery.contrib.testing.worker import start_worker

@pytest.fixture(scope="session")
def own_worker(celery_session_app, lockable_worker_settings):
    celery_session_app.conf.update(lockable_worker_settings)
    with start_worker(celery_session_app) as worker:
        yield worker
"""

PAGES = "".join((ROOT / "docs" / page).read_text() for page in ("testing.md", "guarantees.md"))
MANUAL = dict(re.findall(r"```python\n# (\S+\.py)\n(.*?)```", PAGES, re.DOTALL))
MANUAL["test_refresh.py"] += """
def test_a_burst_runs_once(isolated_locks):
    first, second = refresh.delay(42), refresh.delay(42)
    assert second.duplicate and second.id == first.id
"""
MANUAL["test_books.py"] += """
def test_each_run_books_the_amount_and_the_fee(isolated_locks, total):
    book.delay(7, 100, fee=3).get()
    book.delay(7, 50, fee=2).get()
    assert total() == 145
"""
MANUAL["test_worker.py"] += """
def test_the_next_test_finds_the_lock_free(celery_session_worker, isolated_locks):
    result = refresh.delay(42)
    assert not result.duplicate and result.get(timeout=30) == 42
"""


def from_manual(*names):
    return {name: MANUAL[name] for name in names}


def eager_project(conftest=""):
    files = {"conftest.py": f'pytest_plugins = ["celery_lockable.testing"]\n{conftest}', "test_own.py": TESTS}
    return files | from_manual("test_refresh.py", "proj/books.py", "test_books.py")


@pytest.fixture
def run_pytest(tmp_path):
    def run(files, **env):
        (tmp_path / "proj").mkdir()
        for name, text in ({"proj/tasks.py": PROJECT, "pytest.ini": ""} | files).items():
            (tmp_path / name).write_text(text)
        base = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTHONDONTWRITEBYTECODE": ""}
        base |= {"LOCKABLE_TEST_REDIS": "", "PRODUCTION": f"redis://127.0.0.1:{free_port()}", "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--assert=plain"]
        command += ["-W", "error::celery.exceptions.CDeprecationWarning"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | base | env, capture_output=True, text=True).stdout

    return run


def test_the_fixtures_work_on_fakeredis(run_pytest):
    output = run_pytest(eager_project())
    assert "\n14 passed in" in output, output


def test_the_fixtures_work_on_a_real_redis_and_delete_only_their_own_keys(run_pytest, redis_server):
    redis_server.redis.set("lockable:v1:value:theirs", 1)
    output = run_pytest(eager_project(), LOCKABLE_TEST_REDIS=redis_server.url)
    assert "\n14 passed in" in output, output
    assert "cmdstat_evalsha" in redis_server.redis.info("commandstats")
    assert redis_server.redis.keys() == [b"lockable:v1:value:theirs"]


def test_without_any_redis_the_error_says_what_to_do(run_pytest):
    output = run_pytest(eager_project("import sys; sys.modules['fakeredis'] = None"))
    assert "install fakeredis[lua], set LOCKABLE_TEST_REDIS" in output and "13 errors" in output, output


@pytest.mark.parametrize("redis", ["fakeredis", repeat("real")])
def test_celery_s_session_worker_serves_every_test_on_the_memory_broker(run_pytest, redis_server, redis):
    files = from_manual("conftest.py", "test_worker.py")
    files |= {"proj/tasks.py": PROJECT + WORKER_TASKS, "test_own.py": WORKER_TESTS}
    output = run_pytest(files, LOCKABLE_TEST_REDIS=redis_server.url if redis == "real" else "")
    assert "\n17 passed in" in output, output
    assert redis_server.redis.keys() == []


def test_without_any_redis_a_session_worker_s_error_says_what_to_do(run_pytest):
    files = from_manual("conftest.py", "test_worker.py")
    files["conftest.py"] += "import sys; sys.modules['fakeredis'] = None"
    output = run_pytest(files)
    assert output.count("E   celery_lockable.errors.ConfigurationError: the tests have no Redis") == 2, output


@pytest.mark.parametrize("worker", ["celery_session_worker", "celery_worker", "own_worker"])
def test_each_kind_of_test_worker_shares_the_test_s_locks(run_pytest, worker):
    conftest = 'pytest_plugins = ["celery_lockable.testing", "celery.contrib.pytest"]'
    output = run_pytest(
        {"conftest.py": conftest, "test_it.py": SHARED_TASK_TESTS.replace("WORKER", worker) + OWN_WORKER}
    )
    assert "\n2 passed in" in output, output
