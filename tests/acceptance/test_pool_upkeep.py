"""The worker takes no harm when its search for a dead child is interrupted, or a reconnect resets its pool."""

import psutil

from celery_lockable import operations
from tests.support import scripts
from tests.support.waiting import wait_for

APP = """
import signal
from celery.concurrency.asynpool import AsynPool
from tests.support.script_app import app, history


def interrupted(pool, child, flush=AsynPool.process_flush_queues):
    if not history.events("interrupted"):
        history.write(interrupted=True)
        {interruption}
    flush(pool, child)


AsynPool.process_flush_queues = interrupted
"""


def replace_a_running_call(site, interruption):
    """The forked process keeps the child's pipe open, so Celery does not see the child die, and we look first."""
    (site.directory / "interrupted.py").write_text(APP.format(interruption=interruption))
    worker = site.start_worker(app="interrupted", concurrency=1)
    site.app.send_task("script_plain", ("helper", "fork")).get(30)
    site.tasks["job"].apply_async(("k", "old"), {"hold": "never"}, concurrency_key="k")
    site.history.started("old")
    newer = site.tasks["job"].apply_async(("k", "new"), concurrency_key="k", concurrency_replace="running")
    wait_for(lambda: site.history.events("interrupted"))
    scripts.kill_all(site.directory)
    return worker, newer


def test_a_cold_shutdown_may_begin_while_a_dead_child_is_being_replaced(celery_setup):
    worker, _ = replace_a_running_call(celery_setup, "signal.raise_signal(signal.SIGQUIT)")
    worker.wait()
    assert "IndexError" not in worker.logs()


def test_a_callback_may_ask_for_a_dead_child_to_be_replaced_while_it_is_being_replaced(celery_setup):
    worker, newer = replace_a_running_call(celery_setup, "pool.maintain_pool()")
    assert newer.get(30) == "new"
    assert "KeyError" not in worker.logs()


def test_a_warm_shutdown_ends_though_a_child_dies_and_the_broker_then_drops(celery_setup, proxy_to):
    proxy = proxy_to(celery_setup.broker.container)
    worker = celery_setup.start_worker(concurrency=2, broker_url=proxy.url, lockable_redis=celery_setup.redis.url)
    result = celery_setup.tasks["finished"].delay("long", hold="the end")
    busy = celery_setup.history.started("long").pid
    worker.kill("SIGTERM")
    worker.wait_for_log("Warm shutdown")
    (idle,) = (child for child in psutil.Process(worker.pid).children() if child.pid != busy)
    idle.kill()
    wait_for(lambda: not idle.is_running() or idle.status() == "zombie")
    celery_setup.app.control.ping(limit=1)  # so the worker's loop has seen the death
    proxy.drop_connections()
    worker.wait_for_log("An event failed while the consumer was stopped")
    celery_setup.history.release("the end")
    assert result.get(30) == "long"
    worker.wait(30)


def test_no_call_waits_in_a_child_that_was_just_taking_a_long_task_as_the_broker_dropped(celery_setup, proxy_to):
    app, history, proxy = celery_setup.app, celery_setup.history, proxy_to(celery_setup.broker.container)
    worker = celery_setup.start_worker(concurrency=2, broker_url=proxy.url, lockable_redis=celery_setup.redis.url)
    task, children = celery_setup.tasks["finished"], psutil.Process(worker.pid).children()
    for child in children:
        child.suspend()
    long = task.delay("long", hold="the end")
    wait_for(lambda: operations.explain(app, long.id).state == "running" and app.control.ping(limit=1))
    proxy.drop_connections()
    worker.wait_for_log("Connected to", 2)
    for child in children:
        child.resume()
    history.started("long")
    task.delay("second", hold="a moment")
    history.started("second")
    third = task.delay("third")
    worker.wait_for_log(f"[{third.id}] received")
    wait_for(lambda: app.control.ping(limit=1))
    history.release("a moment")
    assert third.get(30) == "third"
    history.release("the end")
