"""The pool replaces a child while one of our threads holds a lock. The new child must not inherit it."""

import pytest

from tests.support.waiting import wait_for

#: Recording a skipped call takes three locks in the main process. Under one of them, the pool's only child dies.
HOLDING = """
import os, threading, time
import psutil
from celery.backends.redis import RedisBackend
from celery.signals import worker_before_create_process
from tests.support.history import History
from tests.support.worker_app import app

main, users_lock, about_to_fork = os.getpid(), threading.Lock(), threading.Event()
worker_before_create_process.connect(lambda **_: about_to_fork.set(), weak=False)

def hold(name):
    if os.getpid() == main and name == app.conf.lock_to_hold:
        about_to_fork.clear()
        [child.kill() for child in psutil.Process().children()]
        about_to_fork.wait()
        History(".").write(holding=name)
        time.sleep(0.3)

def create_client(self, create=RedisBackend._create_client, **options):
    if threading.current_thread() is not threading.main_thread():
        hold("backend")
    return create(self, **options)

RedisBackend._create_client = create_client

@app.task(name="errback_with_locks")
def take_locks(request, error, traceback):
    import slow_module
    with users_lock:
        hold("errback")
    return os.getpid()

@app.task(name="slow_errback")
def take_a_lock_for_a_while(request, error, traceback):
    with users_lock:
        time.sleep(0.25)
    return os.getpid()
"""


@pytest.mark.parametrize("lock", ["backend", "import", "errback"])
def test_a_new_child_inherits_no_held_lock(celery_setup, lock):
    app, history = celery_setup.app, celery_setup.history
    (celery_setup.directory / "holding.py").write_text(HOLDING)
    (celery_setup.directory / "slow_module.py").write_text("import holding\nholding.hold('import')")
    worker = celery_setup.start_worker(app="holding", concurrency=1, lock_to_hold=lock)
    celery_setup.tasks["period"].delay().get(30)
    skipped = app.send_task("period", link_error=app.signature("errback_with_locks"))
    wait_for(lambda: history.events("holding"))
    assert app.send_task("errback_with_locks", (None, None, None)).get(30) not in (worker.pid, history.runs()[0].pid)
    wait_for(skipped.failed)
    assert "it may hang" not in worker.logs()


def test_a_backlog_of_errbacks_makes_way_for_new_children(celery_setup):
    """Several run at once, and queue for one lock. Together they take longer than a fork waits for one."""
    app = celery_setup.app
    (celery_setup.directory / "holding.py").write_text(HOLDING)
    worker = celery_setup.start_worker(app="holding", concurrency=1, lock_to_hold=None, worker_max_tasks_per_child=1)
    celery_setup.tasks["period"].delay().get(30)
    for _ in range(100):
        app.send_task("period", link_error=app.signature("slow_errback"))
    results = [app.send_task("slow_errback", (None, None, None)) for _ in range(3)]
    assert len({result.get(30) for result in results}) == 3 and "it may hang" not in worker.logs()
