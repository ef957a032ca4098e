"""The manual's Python, run as it stands there."""

import re
import sqlite3
from contextlib import closing

import pytest
from celery import Celery
from prometheus_client import CollectorRegistry
from pydantic import BaseModel

from celery_lockable import LockableTask, runtime, signals
from celery_lockable.calls.options import check_task
from tests.support.site import ROOT

#: Pages whose snippets need no worker. They run in order, with the names that a reader would already have.
WITHOUT_A_WORKER = "commands concurrency-keys following-a-call monitoring objects rare-cases task-locks"
#: Pages whose snippets are settings. They name servers that do not exist, so they are read but not connected to.
SETTINGS = "rabbitmq redis serial-queues"
WITH_A_WORKER = "guarantees index second-calls"
#: In test_examples.py, test_web_mounts.py, test_locks_kinds.py and test_testing.py.
ELSEWHERE = "beat django flask run-limits dashboard locks testing"


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_every_page_that_has_python_is_tested():
    tested = " ".join([WITHOUT_A_WORKER, SETTINGS, WITH_A_WORKER, ELSEWHERE]).split()
    assert {page.stem for page in ROOT.glob("docs/*.md") if snippets(page)} == set(tested)


def run_with_a_worker(site, files, calls):
    for name, code in files.items():
        (site.directory / name).write_text(code.replace("redis://localhost:6379/0", site.redis.url))
    site.start_worker(app="tasks")
    caller = site.spawn("caller", "-c", calls)
    assert caller.wait() == 0, caller.logs()


def test_the_readme(celery_setup):
    (tasks,) = snippets("README.md")
    calls = "from tasks import *\nfor call in refresh.s(1), book.s(1), push.s(1, 2): call.delay().get(30)"
    run_with_a_worker(celery_setup, {"tasks.py": tasks}, calls)


def test_the_tutorial(celery_setup):
    config, tasks, calls = snippets("docs/index.md")
    run_with_a_worker(celery_setup, {"celeryconfig.py": config, "tasks.py": tasks}, calls)


def test_debounce_newest_wins_and_joining(celery_setup):
    tasks, calls = zip(*(code.rsplit("\n\n\n", 1) for code in snippets("docs/second-calls.md")), strict=True)
    start = "from celery_lockable import LockableTask\nfrom tests.support.worker_app import app"
    files = {"tasks.py": "\n".join([start, *tasks])}
    run_with_a_worker(celery_setup, files, "\n".join(["from tasks import *", *calls]))


class Request(BaseModel):
    id: int


@pytest.mark.parametrize("page", WITHOUT_A_WORKER.split())
def test_a_page_that_needs_no_worker(celery_setup, monkeypatch, page):
    monkeypatch.setattr("prometheus_client.REGISTRY", CollectorRegistry())
    monkeypatch.setattr("celery_lockable.prometheus.count_events.__defaults__", (CollectorRegistry(),))
    for name in signals.__all__:  # so that the page's receivers do not outlive this test
        monkeypatch.setattr(getattr(signals, name), "receivers", [])
    celery_setup.tasks["laned"].delay()
    names = {"__name__": "manual", "app": celery_setup.app, "LockableTask": LockableTask, "Request": Request}
    names["result"] = celery_setup.tasks["laned"].delay()
    for code in snippets(f"docs/{page}.md"):
        exec(code.replace("@app.task(", "@app.task(shared=False, "), names)
    for task in celery_setup.tasks.values():
        if isinstance(task, LockableTask):
            check_task(task)


def test_the_fenced_write_of_the_guarantees(celery_setup):
    path = celery_setup.directory / "books.sqlite3"
    start = f"""from tests.support.worker_app import app
import sqlite3
app.conf.lockable_serial_queues = ["ledger"]
db = sqlite3.connect({str(path)!r}, isolation_level=None)
"""
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("CREATE TABLE books AS SELECT 0 AS total, 0 AS fence")
        files = {"tasks.py": start + snippets("docs/guarantees.md")[0]}
        run_with_a_worker(celery_setup, files, "from tasks import *\nfor n in 5, 7: book.delay(n).get(30)")
        assert db.execute("SELECT total FROM books").fetchone() == (12,)


@pytest.mark.parametrize("page", SETTINGS.split())
def test_the_settings_on_a_page_are_accepted(page):
    for code in snippets(f"docs/{page}.md"):
        with Celery(broker="memory://", set_as_current=False) as app:
            exec(code, names := {"app": app})
            if settings := {name: value for name, value in names.items() if name.startswith(("lockable_", "broker_"))}:
                app.conf.update({"broker_url": "redis://broker.invalid"} | settings)
                assert runtime.store_for(app).keys.root.startswith("lockable:")
