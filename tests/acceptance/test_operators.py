"""The operators' commands, on real workers."""

import json
import signal

import pytest
from celery.exceptions import TaskRevokedError
from kombu import Exchange, Queue, binding

from celery_lockable import operations
from tests.acceptance.test_upgrade import Release
from tests.support.matrix import each_broker, each_transport
from tests.support.releases import FIRST_RELEASE, unpack
from tests.support.site import APP, LEASE
from tests.support.upgrade_steps import send
from tests.support.waiting import stays, wait_for

KILLED_PURGE = """
import itertools, os, signal
from celery_lockable import operations
from tests.support.worker_app import app

store, count = app.backend.store_result, itertools.count()

def store_or_die(*args, **kwargs):
    return store(*args, **kwargs) if next(count) < 30 else os.kill(os.getpid(), signal.SIGKILL)

app.backend.store_result = store_or_die
operations.purge(app, "a")
"""


def command(site, *arguments, status=0):
    process = site.spawn(f"command{len(site.processes)}", "-m", "celery", "-A", APP, "lockable", *arguments)
    assert process.wait() == status, process.logs()
    return process.logs()


def lane_findings(app):
    return [finding for finding in operations.check(app, timeout=0.2) if finding.subject == "lanes"]


def faults(app):
    return [finding.message for finding in operations.check(app) if finding.level == "fault"]


@each_broker
def test_a_paused_queue_finishes_its_task_and_starts_none_on_any_worker(celery_setup):
    celery_setup.configure(lockable_serial_queues=["ledger"])
    app, history = celery_setup.app, celery_setup.history

    def ledger():
        (queue,) = operations.serial_queues(app)
        return queue

    assert (ledger().owner, ledger().backlog) == (None, 0)
    results = [app.tasks["plain"].apply_async(("k", n), {"hold": "end"}, queue="ledger") for n in range(4)]
    celery_setup.start_workers(2, pool="threads")
    host = history.started(0).host
    wait_for(lambda: ledger().running and len(ledger().workers) == 2)
    assert (ledger().owner, ledger().running) == (host, f"plain[{results[0].id}]")

    assert "Paused 'ledger'" in command(celery_setup, "pause", "ledger")
    assert faults(app) == []  # it also waits a second, in which the owner hears of the pause
    history.release("end")
    wait_for(lambda: (ledger().owner, ledger().backlog) == (None, 3))
    assert app.tasks["plain"].delay("other").get(30) == "other"
    stays(lambda: history.labels(key="k") == [0], 0.7)
    operations.resume(app, "ledger")
    history.ended(3)
    assert history.labels(key="k") == [0, 1, 2, 3]


@each_broker
def test_check_finds_a_worker_that_consumes_without_the_lock(celery_setup):
    celery_setup.configure(lockable_serial_queues=["ledger"])
    rogue = celery_setup.start_worker("-Q", "ledger", pool="threads", lockable_serial_queues=[])
    blame = f"{rogue.name} consumes the serial queue 'ledger' without the lock"
    wait_for(lambda: any(blame in fault for fault in faults(celery_setup.app)))
    report = json.loads(command(celery_setup, "check", "--json", "--timeout", "3", status=1))
    assert not report["ok"] and any(blame in finding["message"] for finding in report["findings"])


def test_release_warns_of_a_running_holder_which_then_learns_of_its_loss(celery_setup):
    task, history = celery_setup.tasks["finished"], celery_setup.history
    celery_setup.start_worker()
    first = task.delay(label="first", hold="end", then=["check"])
    history.started("first")
    (lock,) = operations.list_locks(celery_setup.app)
    assert (lock.task_id, lock.state) == (first.id, "running")
    assert f"the holder on {lock.host} is alive" in command(celery_setup, "release", lock.key, "--yes")
    assert task.delay(label="second").get(30) == "second"
    history.release("end")
    assert first.get(30) == "lost"


def test_a_purge_that_is_killed_loses_no_call_and_the_lane_goes_on(celery_setup):
    app, task, history = celery_setup.app, celery_setup.tasks["laned"], celery_setup.history
    celery_setup.start_worker(pool="threads")
    task.delay("a", "first", hold="end")
    history.started("first")
    waiting = [task.delay("a", number) for number in range(150)]
    assert operations.lane(app, "a").state == "running"
    purge = celery_setup.spawn("purge", "-c", KILLED_PURGE)
    assert purge.wait() == -signal.SIGKILL, purge.logs()
    assert operations.lanes(app).unfinished_purges == {"a": 10}
    assert 110 <= operations.purge(app, "a") <= 120  # the worker may record those 10
    assert {result.state for result in waiting} == {"REVOKED"}
    with pytest.raises(TaskRevokedError):
        waiting[-1].get(5)
    history.release("end")
    task.delay("a", "after").get(30)
    assert history.labels() == ["first", "after"]
    celery_setup.no_keys_left()


@each_transport
def test_check_and_status_name_a_lanes_queue_that_no_worker_consumes(celery_setup):
    celery_setup.configure(task_routes={"laned": "orphan"})
    app = celery_setup.app
    celery_setup.start_worker(pool="threads")
    wait_for(lambda: "'orphan', to which the task laned is routed" in str(operations.check(app, timeout=0.3)))
    assert faults(app) == []
    result = app.tasks["laned"].delay("a")
    wait_for(lambda: "No worker consumes the queue 'orphan', so the lane 'a' waits" in str(faults(app)))
    assert " orphan " in command(celery_setup, "status")
    app.control.add_consumer("orphan")
    assert result.get(30) == "a"


def test_a_worker_that_is_too_busy_to_answer_is_no_fault_of_a_lanes_queue(celery_setup):
    celery_setup.start_worker(pool="solo")
    celery_setup.tasks["plain"].delay("busy", hold="end")
    celery_setup.history.started("busy")
    celery_setup.tasks["laned"].delay("a")
    (finding,) = wait_for(lambda: lane_findings(celery_setup.app))  # once it has not checked in for a lease
    assert finding.level == "warning" and "'celery'" in finding.message


def test_calls_that_the_last_worker_leaves_behind_are_a_fault(celery_setup):
    app, worker = celery_setup.app, celery_setup.start_worker(pool="threads")
    operations.pause(app, lane="a")
    celery_setup.tasks["laned"].delay("a")
    assert faults(app) == []
    worker.kill(signal.SIGTERM), worker.wait()
    operations.resume(app, lane="a")
    assert "No worker consumes the queue 'celery', so the lane 'a' waits for laned" in command(
        celery_setup, "check", status=1
    )


def test_check_blames_no_worker_for_the_backlog_of_a_queue_with_bindings(celery_setup):
    exchange = Exchange("events", "direct")
    celery_setup.configure(task_queues=[Queue("celery"), Queue("bound", [binding(exchange, "paid")])])
    app, history, route = celery_setup.app, celery_setup.history, {"exchange": "events", "routing_key": "paid"}
    celery_setup.start_worker(pool="threads", concurrency=1)
    app.tasks["plain"].apply_async(("busy",), {"hold": "end"}, queue="bound", **route)
    history.started("busy")
    results = [app.tasks["laned"].apply_async(("a", number), queue="bound", **route) for number in range(2)]
    stays(lambda: not lane_findings(app), 1.5 * LEASE)
    assert operations.lane(app, "a").queue == "bound"
    history.release("end")
    assert [result.get(30) for result in results] == [0, 1] == history.labels(key="a")


def test_check_reports_calls_in_the_old_format_until_a_worker_has_taken_them_over(celery_setup, tmp_path_factory):
    old = Release(celery_setup, unpack(FIRST_RELEASE, tmp_path_factory.mktemp("old")))
    old.run(send, [["laned", ["a", number]] for number in range(2)])
    assert "that an older celery_lockable stored" in str(lane_findings(celery_setup.app))
    celery_setup.start_worker(pool="threads")
    wait_for(lambda: not lane_findings(celery_setup.app))
