"""When prefork stops a guarded body, the processes that the body started stop too, before its hold is freed."""

import os
import signal

import pytest
from billiard.exceptions import SoftTimeLimitExceeded

from tests.support import scripts
from tests.support.site import Site
from tests.support.waiting import stays, wait_for

APP = "tests.support.script_app"


class Scripts:
    def __init__(self, site):
        self.site, self.directory = site, site.directory

    def send(self, task, key, how="run", **options):
        return self.site.app.send_task(task, (key, how), **options)

    def start(self, task, key, how="run", **options):
        result = self.send(task, key, how, **options)
        scripts.started(self.directory, key)
        return result

    def runs(self, key):
        return [event for event in self.site.history.events("script") if event["script"] == key]

    def found_by_next_run(self, key):
        return wait_for(lambda: self.runs(key)[1:], what=f"the next run of {key!r}")[0]["found"]

    def left(self, key):
        return scripts.still_running(self.directory, key)

    def are_all_running(self, key):
        return self.left(key) == scripts.started(self.directory, key)


@pytest.fixture
def shell(celery_setup):
    scripts.install(celery_setup.directory)
    yield Scripts(celery_setup)
    scripts.kill_all(celery_setup.directory)


def test_however_a_body_is_stopped_the_next_run_finds_none_of_its_processes(celery_setup, shell):
    celery_setup.configure(lockable_serial_queues=["serial"], lockable_serial_lock_timeout=3)
    worker = celery_setup.start_worker(app=APP, concurrency=11)
    celery_setup.wait_until_listening(worker)
    calls = {
        "replaced": ("script_newest", "run", {}),
        "replaced_in_system": ("script_newest", "system", {}),
        "replaced_after_a_fork": ("script_newest", "fork_and_wait", {}),
        "revoked": ("script_laned", "run", {}),
        "revoked_in_system": ("script_laned", "system", {}),
        "killed": ("script_laned_late", "run", {}),
        "killed_with_a_lock": ("script_finished_late", "run", {}),
        "hard_limit": ("script_laned", "run", {"time_limit": 3}),
        "soft_limit": ("script_laned", "run", {"soft_time_limit": 3}),
        "serial_timeout": ("script_plain", "run", {"queue": "serial"}),
    }
    results = {key: shell.start(task, key, how, **options) for key, (task, how, options) in calls.items()}

    for key, (task, how, options) in calls.items():
        if key.startswith("killed"):  # the broker delivers these again
            os.kill(shell.runs(key)[0]["pid"], signal.SIGKILL)
        else:
            shell.send(task, key, how, **options)
        if key.startswith("revoked"):
            results[key].revoke(terminate=True)

    assert {key: shell.found_by_next_run(key) for key in calls} == {key: [] for key in calls}
    had_no_time_to_clean_up = [key for key in calls if not (shell.directory / f"{key}.cleaned").exists()]
    assert had_no_time_to_clean_up == ["replaced_after_a_fork"]  # which is no script


def test_a_stopped_body_takes_no_other_tasks_processes_with_it(celery_setup, shell):
    worker = celery_setup.start_worker(app=APP, concurrency=1)
    for key in ("plain", "returned", "raised"):
        celery_setup.history.release(key)
    shell.start("script_plain", "plain", "return").get(30)
    shell.start("script_newest", "returned", "return").get(30)
    shell.start("script_newest", "raised", "raise").get(30, propagate=False)
    shell.start("script_newest", "replaced")
    assert len({shell.runs(key)[0]["pid"] for key in ("plain", "returned", "raised", "replaced")}) == 1
    assert os.getpgid(shell.runs("replaced")[0]["pid"]) == os.getpgid(shell.left("replaced")[0]) == worker.pid

    shell.send("script_newest", "replaced")
    assert shell.found_by_next_run("replaced") == []

    shell.start("script_plain", "plain_killed", "return")
    os.kill(shell.runs("plain_killed")[0]["pid"], signal.SIGKILL)
    celery_setup.tasks["laned"].delay().get(30)
    assert [key for key in ("plain", "returned", "raised", "plain_killed") if not shell.are_all_running(key)] == []


def test_a_body_that_has_ended_keeps_its_processes_though_a_newer_call_stops_its_child(celery_setup, shell):
    celery_setup.start_worker(app=APP)
    celery_setup.history.release("lingering")
    shell.start("script_newest", "lingering", "return")
    wait_for(lambda: celery_setup.history.events("lingering"))
    shell.send("script_newest", "lingering")
    stays(lambda: shell.are_all_running("lingering"), 3)
    celery_setup.history.release("postrun")
    assert shell.found_by_next_run("lingering") == scripts.started(shell.directory, "lingering")


def test_a_cold_shutdown_stops_guarded_bodies_processes_before_another_worker_goes_on(celery_setup, shell):
    worker = celery_setup.start_worker(app=APP, concurrency=3)
    shell.start("script_finished_late", "run")
    shell.start("script_laned_late", "system", "system")
    shell.start("script_plain", "plain", "return")
    celery_setup.start_worker(app=APP)
    worker.stop_coldly()
    assert shell.found_by_next_run("run") == shell.found_by_next_run("system") == []
    worker.wait()
    assert shell.are_all_running("plain")


def test_a_newer_call_stops_a_body_and_its_processes_when_sigterm_is_remapped(celery_setup, shell, monkeypatch):
    monkeypatch.setenv("REMAP_SIGTERM", "SIGQUIT")
    monkeypatch.setattr(Site, "fork_server", None)  # billiard reads the variable as it is imported
    celery_setup.start_worker(app=APP, concurrency=1)
    old = shell.start("script_newest", "replaced")
    shell.send("script_newest", "replaced")
    assert shell.found_by_next_run("replaced") == []
    wait_for(old.ready)
    assert old.state == "REVOKED"


def test_a_soft_time_limit_frees_a_finished_lock_only_once_the_bodys_processes_have_stopped(celery_setup, shell):
    celery_setup.start_worker(app=APP)
    with pytest.raises(SoftTimeLimitExceeded):
        shell.start("script_finished", "soft", soft_time_limit=2).get(30)
    assert shell.left("soft") == []
