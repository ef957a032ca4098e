"""What a real Flower shows of guarded calls."""

from contextlib import suppress

import requests

from celery_lockable import operations
from tests.support.processes import free_port
from tests.support.site import APP
from tests.support.waiting import wait_for


def test_flower_shows_each_calls_state_and_revokes_one_that_waits(celery_setup, monkeypatch):
    site, app, tasks, port = celery_setup, celery_setup.app, celery_setup.tasks, free_port()
    site.configure(task_send_sent_event=True)
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    site.spawn("flower", "-m", "celery", "-A", APP, "flower", "--address=127.0.0.1", f"--port={port}")
    site.start_worker("--task-events")
    api = f"http://127.0.0.1:{port}/api"

    def states():
        with suppress(requests.ConnectionError):
            return {id: task["state"] for id, task in requests.get(f"{api}/tasks", timeout=30).json().items()}
        return {}

    def show(expected):
        wait_for(lambda: {result: states().get(result.id) for result in expected} == expected, what=expected)

    wait_for(lambda: tasks["plain"].delay().get(30) and states(), what="Flower to listen")
    running = tasks["coalesced"].apply_async(("lane", "running"), {"hold": "end"}, lock_until="finished")
    site.history.started("running")
    waiting, revoked, cancelled = (tasks["laned"].delay("lane", label) for label in ("waiting", "revoked", "cancelled"))
    assert tasks["coalesced"].apply_async(("lane",), lock_until="finished").id == running.id
    tasks["period"].delay().get(30)
    skipped = app.send_task("period")
    show({running: "STARTED", waiting: "PENDING", revoked: "PENDING", skipped: "FAILURE"})

    assert operations.cancel(app, cancelled.id)
    requests.post(f"{api}/task/revoke/{revoked.id}", timeout=30).raise_for_status()
    show({revoked: "REVOKED", cancelled: "REVOKED"})
    site.history.release("end")
    show({running: "SUCCESS", waiting: "SUCCESS", revoked: "REVOKED", cancelled: "REVOKED"})
    assert site.history.labels(key="lane") == ["running", "waiting"]
