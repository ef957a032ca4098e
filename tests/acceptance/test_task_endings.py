"""Every way in which a task can end frees its lock, its slot and its queue, and never before the body has stopped."""

import os
import signal

import psutil
import pytest
from celery import chord
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError
from celery.worker.request import Request

from tests.support.history import most_at_once
from tests.support.matrix import each_pool
from tests.support.processes import RedisServer, free_port
from tests.support.waiting import stays, wait_for


@pytest.fixture
def send(celery_setup):
    """Each call has all three guards, unless its options say otherwise."""
    celery_setup.configure(lockable_serial_queues=["ledger"], lockable_lease=30)  # so that nothing is freed by a lapse

    def send(key, task="finished", options=None, **script):
        options = {"concurrency_key": "lane", "queue": "ledger"} | (options or {})
        result = celery_setup.tasks[task].apply_async((key,), script, **options)
        assert not result.duplicate
        return result

    return send


def assert_freed(celery_setup, send, key, task="finished"):
    wait_for(lambda: not celery_setup.tasks[task].is_locked(key), 10)
    assert send(key, task, label=f"after {key}").get(10) == f"after {key}"


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@each_pool
def test_each_final_exit_of_a_body_frees_everything(celery_setup, send, pool):
    celery_setup.start_worker(pool=pool)
    with pytest.raises(ValueError, match="raise"):
        send("raise", then=["raise"]).get(30)
    assert not celery_setup.tasks["finished"].is_locked("raise")
    for ending in ("ignore", "reject"):
        send(ending, "finished_late", then=[ending])
        celery_setup.history.ended(ending)
        assert_freed(celery_setup, send, ending, "finished_late")
    assert send("replace", then=["replace"]).get(30) == "replace replaced"
    assert_freed(celery_setup, send, "replace")
    assert most_at_once(celery_setup.history.runs(key="replace")) == 1


@pytest.mark.parametrize("options", [{}, {"concurrency_key": None, "queue": "celery"}], ids=["all guards", "lock"])
def test_retries_and_requeues_keep_the_lock_and_never_overlap(celery_setup, send, options):
    tasks, history = celery_setup.tasks, celery_setup.history
    celery_setup.start_worker()
    for name, key, then in [
        ("finished", "countdown", ["retry", "retry"]),
        ("finished", "at once", ["retry_now", "retry_now"]),
        ("autoretrying", "auto", ["raise", "raise"]),
        ("finished_late", "requeue", ["requeue", "requeue"]),
    ]:
        result = send(key, name, options, then=then, seconds=0.05)
        while True:
            locked = tasks[name].is_locked(key)
            if len(history.runs(key)) == 3:
                break
            assert locked
        assert result.get(30) == key
        assert not tasks[name].is_locked(key)
        assert most_at_once(history.runs(key)) == 1
    with pytest.raises(Exception, match="Can't retry"):
        send("exhausted", "finished", options, then=["retry"] * 3).get(30)
    assert not tasks["finished"].is_locked("exhausted")


def test_a_killed_child_frees_everything_or_runs_again_if_it_is_acks_late(celery_setup, send):
    celery_setup.start_worker()
    with pytest.raises(WorkerLostError):
        send("early", then=["die"]).get(30)
    assert_freed(celery_setup, send, "early")
    result = send("late", "finished_late", then=["die"])
    send("next")
    assert result.get(30) == "late"
    celery_setup.history.ended("next")
    assert celery_setup.history.labels()[-3:] == ["late", "late", "next"]


def test_a_hard_time_limit_frees_everything_once_the_child_is_dead(celery_setup, send):
    celery_setup.start_worker()
    result = send("slow", options={"time_limit": 1}, hold="never", stubborn=True)
    child = celery_setup.history.started("slow").pid
    wait_for(lambda: not celery_setup.tasks["finished"].is_locked("slow"))
    assert not is_running(child)
    with pytest.raises(TimeLimitExceeded):
        result.get(30)
    assert_freed(celery_setup, send, "slow")


def test_a_time_limit_or_a_terminate_under_gevent_frees_everything(celery_setup, send):
    celery_setup.start_worker(pool="gevent")
    with pytest.raises(TimeLimitExceeded):
        send("slow", options={"time_limit": 0.5}, hold="never").get(30)
    assert_freed(celery_setup, send, "slow")
    result = send("ended", hold="never")
    celery_setup.history.started("ended")
    result.revoke(terminate=True)
    assert_freed(celery_setup, send, "ended")


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_call_past_its_time_limit_does_not_run_again_if_the_backend_is_full(celery_setup, tmp_path, request, pool):
    backend = RedisServer(tmp_path / "results")
    request.addfinalizer(backend.teardown)
    backend.redis.config_set("maxmemory", 1)
    celery_setup.start_worker(pool=pool, result_backend=backend.url, task_acks_late=True)
    task, options = celery_setup.tasks["finished"], {"concurrency_key": "lane"}
    task.apply_async(("slow",), {"hold": "never"}, time_limit=1, **options)
    task.apply_async(("next",), **options)
    celery_setup.history.ended("next", timeout=20)
    assert celery_setup.history.labels() == ["slow", "next"]


def test_a_terminated_task_keeps_everything_until_its_body_stops(celery_setup, send):
    history = celery_setup.history
    celery_setup.start_worker()
    result = send("stubborn", hold="never", stubborn=True)
    send("next")
    child = history.started("stubborn").pid
    result.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        result.get(30)
    stays(lambda: celery_setup.tasks["finished"].is_locked("stubborn") and not history.runs("next"), 1)
    os.kill(child, signal.SIGKILL)
    history.ended("next")
    assert_freed(celery_setup, send, "stubborn")


def test_a_call_that_is_revoked_or_expires_before_it_runs_frees_everything(celery_setup, send):
    history, ordinary = celery_setup.history, {"queue": "celery", "concurrency_key": None}
    worker = celery_setup.start_worker(concurrency=1)
    celery_setup.tasks["plain"].delay("blocker", hold="end")
    history.started("blocker")
    prefetched, scheduled = send("prefetched"), send("scheduled", options=ordinary | {"countdown": 600})
    parked, expired = send("parked"), send("expired", options={"expires": 0.5})
    expired_here = send("expired here", options=ordinary | {"expires": 2})
    worker.wait_for_log(f"[{prefetched.id}] received")
    celery_setup.app.control.revoke([parked.id, prefetched.id, scheduled.id])
    keys = ("prefetched", "scheduled", "expired here", "parked", "expired")
    wait_for(lambda: not any(map(celery_setup.tasks["finished"].is_locked, keys)))
    history.release("end")
    for result in (prefetched, scheduled, parked, expired, expired_here):
        wait_for(lambda result=result: result.state == "REVOKED")
    assert_freed(celery_setup, send, "prefetched")
    assert history.labels() == ["blocker", "after prefetched"]


def test_a_task_that_exits_in_a_thread_fails_once(celery_setup, send):
    celery_setup.start_worker(pool="threads", task_acks_late=True)
    with pytest.raises(WorkerLostError):
        send("exits", then=["exit"] * 2).get(30)
    assert_freed(celery_setup, send, "exits")


def test_an_ended_task_leaves_no_message_for_the_cycle_collector(celery_setup, send):
    (celery_setup.directory / "no_gc.py").write_text(
        "import gc; from tests.support.worker_app import app; gc.disable()"
    )
    worker = psutil.Process(celery_setup.start_worker(app="no_gc").pid)
    sizes = []
    for number in range(40):
        send(number, then=["return", "x" * 500_000]).get(30)
        sizes.append(worker.memory_info().rss)
    assert sizes[-1] - sizes[10] < 10_000_000  # the 30 messages would be over 30 MB


@pytest.mark.parametrize("pool", ["threads", "solo"])
def test_a_task_whose_result_cannot_be_stored_does_not_run_again_and_again(celery_setup, send, pool):
    worker = celery_setup.start_worker(
        pool=pool, result_backend=f"redis://127.0.0.1:{free_port()}", task_acks_late=True
    )
    send("first"), send("second")
    celery_setup.history.ended("second")
    assert celery_setup.history.labels() == ["first", "second"] and "could not take" not in worker.logs()


def test_a_memory_error_in_a_thread_fails_its_call_once(celery_setup):
    """Celery raises that error again in the worker, before it acknowledges the message."""
    task = celery_setup.tasks["laned_late"]
    task.delay("lane", "fails", then=["run_out_of_memory"] * 2)
    behind = task.delay("lane", "behind")
    celery_setup.start_worker(pool="threads")
    assert behind.get(30) == "behind" and celery_setup.history.labels() == ["fails", "behind"]


@pytest.mark.skipif(not hasattr(Request, "_success_was_stored"), reason="an older Celery runs the member again")
@pytest.mark.parametrize("task", ["finished_late", "laned_late"])
def test_a_member_whose_child_dies_after_storing_its_result_runs_once_and_frees_its_hold(celery_setup, task):
    """Celery never tells its chord, as with a plain member."""
    tasks, worker = celery_setup.tasks, celery_setup.start_worker(app="tests.support.dying_member_app")
    result = chord([tasks[task].si("k", "member")], tasks["plain"].si("plain", "body"))()
    worker.wait_for_log("succeeded before the worker was lost")
    celery_setup.no_keys_left()
    assert celery_setup.history.labels() == ["member"] and result.state == "PENDING"
