"""``explain`` names each reason why a call is not running."""

import json
import time

import pytest

from celery_lockable import Lock, operations
from celery_lockable.model.header import HEADER
from tests.support import limited_tasks
from tests.support.matrix import each_broker
from tests.support.waiting import stays, wait_for


@pytest.fixture
def explained(celery_setup):
    def explained(result, state):
        def info():
            found = operations.explain(celery_setup.app, result.id)
            return found if found and found.state == state else None

        found = wait_for(info, what=f"the state {state}")
        assert found.task_id == result.id and found.task_name and found.reason.endswith(".") and ";" in found.reason
        return found

    return explained


@each_broker
def test_each_reason_to_wait(celery_setup, explained):
    app, tasks, history = celery_setup.app, celery_setup.tasks, celery_setup.history
    celery_setup.queues.add("nobody")
    worker = celery_setup.start_worker()
    for task in ("laned", "finished", "period"):
        assert (
            "until its ETA, in 16m" in explained(tasks[task].apply_async((task,), countdown=1000), "scheduled").reason
        )
    unserved = tasks["laned"].apply_async(("unserved",), queue="nobody")
    wait_for(lambda: "no worker consumes its queue, 'nobody'" in explained(unserved, "queued").reason)

    first = tasks["finished"].delay("k", hold="end")
    assert f":{worker.pid}" in explained(first, "running").reason and not operations.cancel(app, first.id)
    assert explained(tasks["finished"].apply_async(retries=1), "blocked").blocked_by == [first.id]

    running = tasks["laned"].delay("lane", hold="end")
    assert explained(running, "running").deliveries == 1 and not operations.cancel(app, running.id)
    assert "room in its pool" in explained(tasks["finished"].delay("pool"), "held").reason
    front = tasks["laned"].delay("pool")
    assert explained(tasks["laned"].delay("pool"), "parked").blocked_by == [front.id]
    ready = explained(front, "ready")  # the blocked call may be ahead, as it looks at its lock now and then
    assert ready.position in (1, 2) and "in line for room in a worker's pool" in ready.reason

    header = json.dumps({"v": 99, "task": "job", "id": "later", "retries": 0})
    later = app.send_task("job", task_id="later", headers={HEADER: header})
    assert "upgrade this worker" in explained(later, "quarantined").reason
    history.release("end")
    running.get(30)
    wait_for(lambda: operations.explain(app, running.id) is None)


def test_a_worker_that_cannot_reach_redis(celery_setup, explained, proxy_to):
    celery_setup.configure(lockable_lease=6)
    proxy = proxy_to(celery_setup.redis)
    celery_setup.start_worker(lockable_redis=proxy.url)
    result = celery_setup.tasks["finished"].apply_async(countdown=1000)
    explained(result, "scheduled")
    proxy.cut()
    assert "has not reached Redis for" in explained(result, "stalled").reason


def test_a_paused_lane_starts_nothing_until_it_is_resumed(celery_setup, explained):
    app, task, history = celery_setup.app, celery_setup.tasks["laned"], celery_setup.history
    celery_setup.start_worker()
    results = [task.delay("lane", number, hold="end") for number in range(2)]
    history.started(0)
    assert [operations.pause(app, lane="lane") for _ in range(2)] == [True, False]
    history.release("end")
    results += [app.send_task("laned", ("lane", 2))]
    assert explained(results[2], "paused").position == 2 and task.delay("other").get(30) == "other"
    stays(lambda: history.labels(key="lane") == [0], 1.5)  # over two looks for lapsed slots
    assert operations.lanes(app).longest[0].paused and operations.resume(app, lane="lane")
    assert [result.get(30) for result in results] == [0, 1, 2] == history.labels(key="lane")
    celery_setup.no_keys_left()


def test_a_paused_run_limit_starts_no_call_and_holds_up_nothing_else(celery_setup, explained):
    app, history = celery_setup.app, celery_setup.history
    limited_tasks.add_limited_tasks(app, celery_setup.directory)
    celery_setup.start_worker(pool="threads", app=limited_tasks.APP)
    assert [operations.pause(app, "repo", kind="lock") for _ in range(2)] == [True, False]
    results = [app.tasks["limited"].delay(["lock repo", "lock shared"], number) for number in range(2)]
    assert explained(results[1], "paused").position == 2
    with Lock("repo", timeout=0):
        pass
    assert app.tasks["limited"].delay(["lock shared"], "other").get(30) == "other"
    stays(lambda: history.labels() == ["other"], 1.2)  # over the limit's next look at its line
    assert operations.resume(app, "repo", kind="lock") and [result.get(30) for result in results] == [0, 1]


def test_after_a_worker_is_killed_nothing_says_that_all_is_well(celery_setup, explained):
    app, task = celery_setup.app, celery_setup.tasks["laned"]
    worker = celery_setup.start_worker(pool="threads")
    running, _, later = task.delay("a", hold="end"), task.delay("a"), task.apply_async(("b",), countdown=1000)
    explained(running, "running")
    wait_for(lambda: time.time() > explained(later, "scheduled").since + 1.5)  # by when its worker is checked on
    worker.kill()
    assert f":{worker.pid} has it, but has not reached Redis" in explained(running, "stalled").reason
    assert operations.lanes(app).longest[0].state == "stalled"
    assert "if that worker is dead" in explained(later, "stalled").reason
    faults = wait_for(lambda: [it.message for it in operations.check(app, timeout=0.1) if it.level == "fault"])
    assert "No worker consumes the queue 'celery', so the lane 'a' waits" in faults[0]


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_signals_say_how_long_a_run_waited_and_took(celery_setup, pool):
    task, history = celery_setup.tasks["laned"], celery_setup.history
    history.release("run signals")
    celery_setup.start_worker(pool=pool)
    first, second = (task.delay("lane", number, seconds=0.5) for number in range(2))
    celery_setup.tasks["plain"].delay().get(30), second.get(30)
    events = wait_for(lambda: len(it := [e for e in history.events("signal") if "waited" in e]) == 4 and it)
    assert [(e["signal"], e["sender"], e["task_id"]) for e in events] == [
        (signal, "laned", result.id) for result in (first, second) for signal in ("run_started", "run_ended")
    ]
    assert events[1]["seconds"] >= 0.5 and events[2]["waited"] == events[3]["waited"] >= 0.4
