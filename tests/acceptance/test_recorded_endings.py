"""Calls that we fail or revoke ourselves, as the result backend and monitors such as Flower see them."""

import shutil
import threading

import pytest

from celery_lockable import TaskLocked, operations
from tests.support.site import LEASE
from tests.support.waiting import wait_for


def test_a_failing_result_backend_delays_only_the_call_that_must_be_recorded(celery_setup):
    results = celery_setup.directory / "results"
    results.mkdir()
    celery_setup.configure(result_backend=results.as_uri())
    app, tasks, history = celery_setup.app, celery_setup.tasks, celery_setup.history
    worker = celery_setup.start_worker()
    tasks["period"].delay().get(30, interval=0.05)
    shutil.rmtree(results)
    duplicate = app.send_task("period")
    worker.wait_for_log("result backend")
    for task in ("finished", "laned"):
        tasks[task].apply_async((task,), ignore_result=True)
        history.ended(task, timeout=10)
    assert "Redis is back" not in worker.logs()
    results.mkdir()
    with pytest.raises(TaskLocked):
        duplicate.get(30, interval=0.05)
    wait_for(lambda: len(history.events("signal")) > 1)
    assert [event["signal"] for event in history.events("signal")] == ["call_rejected", "call_skipped"]


@pytest.fixture
def monitor(celery_setup):
    """What Flower would show: Celery's own model of the events."""
    celery_setup.configure(task_send_sent_event=True)
    app = celery_setup.app
    state = app.events.State()
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": state.event})
        thread = threading.Thread(target=receiver.capture, kwargs={"wakeup": False})
        thread.start()
        wait_for(lambda: celery_setup.redis.redis.pubsub_numpat() or celery_setup.redis.redis.pubsub_channels())
        yield lambda result: getattr(state.tasks.get(result.id), "state", None)
        receiver.should_stop = True
        thread.join()


def test_monitors_hear_of_each_ending_that_we_record(celery_setup, monitor):
    app, tasks, history = celery_setup.app, celery_setup.tasks, celery_setup.history
    first = celery_setup.start_worker("--task-events", task_send_sent_event=False)
    tasks["period"].delay().get(30)
    ended = {"skipped at the worker": app.send_task("period"), "bad option": app.send_task("job", lock="soon")}
    ended["after a step that its caller skipped"] = (tasks["period"].si() | tasks["plain"].si())()
    ended["skipped in the pool"] = (tasks["plain"].si() | tasks["period"].si())()
    ended["its worker died"] = tasks["laned"].delay("lane", hold="end")
    purged = tasks["laned"].delay("lane")
    assert operations.purge(app, "lane") == 1
    history.started("lane")
    wait_for(ended["skipped in the pool"].ready)
    celery_setup.start_worker("--task-events", task_send_sent_event=False)
    first.kill()
    for what, result in ended.items():
        wait_for(lambda result=result: monitor(result) == "FAILURE", 15, what=what)
    assert monitor(purged) == "REVOKED"


def test_a_silent_result_backend_does_not_hold_up_the_timers_of_lanes(celery_setup, proxy_to):
    backend = proxy_to(celery_setup.redis)
    celery_setup.configure(lockable_redis=celery_setup.redis.url)
    tasks, history = celery_setup.tasks, celery_setup.history
    doomed = celery_setup.start_worker(pool="threads")
    lost = tasks["laned"].delay("lost", hold="never")
    history.started("lost")
    doomed.kill()
    backend.cut()
    celery_setup.start_worker(result_backend=backend.url, redis_socket_timeout=300)
    tasks["job"].apply_async(("debounced",), debounce_period=2 * LEASE, ignore_result=True)
    history.ended("debounced", timeout=20)
    assert lost.state == "PENDING"
    backend.mend(), backend.drop_connections()
    wait_for(lambda: lost.state == "FAILURE")
