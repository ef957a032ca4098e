"""``celery worker --autoscale``, with calls that never reach the broker."""

import psutil
import pytest

from celery_lockable import operations
from tests.support.history import most_at_once
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def shrinks_soon(monkeypatch):
    monkeypatch.setenv("AUTOSCALE_KEEPALIVE", "0.5")


def is_alive(child):
    try:
        return child.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def processes(worker):
    return sum(map(is_alive, psutil.Process(worker.pid).children()))


def run_together(site, worker, count, lane):
    """Let ``count`` parked calls go at once, and check that they all get a process."""
    operations.pause(site.app, lane=lane)
    results = [site.tasks["laned"].apply_async((lane,), {"hold": lane}, concurrency_limit=9) for _ in range(count + 2)]
    operations.resume(site.app, lane=lane)
    site.history.started(lane, count)
    site.history.release(lane)
    assert [result.get(30) for result in results] == [lane] * (count + 2)
    assert most_at_once(site.history.runs(lane)) == count


def test_the_pool_grows_and_shrinks_for_calls_that_wait_in_redis(celery_setup):
    worker = celery_setup.start_worker("--autoscale=3,0")
    celery_setup.wait_until_listening(worker)
    run_together(celery_setup, worker, 3, "first")
    wait_for(lambda: processes(worker) == 0, what="the pool to shrink")
    celery_setup.app.control.autoscale(4, 1, reply=True, limit=1, timeout=30)
    run_together(celery_setup, worker, 4, "second")
    wait_for(lambda: processes(worker) == 1, what="the pool to shrink")
