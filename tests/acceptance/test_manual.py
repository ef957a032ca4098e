"""The manual's Python, run as it stands there."""

import dataclasses
import re
import shutil
import sqlite3
from contextlib import closing

import pytest
from celery import Celery
from prometheus_client import CollectorRegistry
from pydantic import BaseModel

from celery_lockable import LockableTask, errors, operations, prometheus, runtime, signals
from celery_lockable.calls.class_checks import check_task
from celery_lockable.calls.options import CLASS_OPTIONS, LATER_CLASS_OPTIONS
from celery_lockable.cli import lockable
from celery_lockable.model.header import CALL_OPTIONS
from celery_lockable.settings import Settings
from tests.support.site import ROOT
from tests.support.waiting import wait_for

#: Pages whose snippets need no worker. They run in order, with the names that a reader would already have.
WITHOUT_A_WORKER = "commands concurrency-keys failures monitoring objects rare-cases reference task-locks waiting-calls"
#: Pages whose snippets are settings. They name servers that do not exist, so they are read but not connected to.
SETTINGS = "rabbitmq redis serial-queues"
WITH_A_WORKER = "guarantees index second-calls"
#: In test_examples.py, test_web_mounts.py, test_locks_kinds.py and test_testing.py.
ELSEWHERE = "beat frameworks dashboard locks testing"

pytestmark = pytest.mark.filterwarnings(
    "error::celery.exceptions.CDeprecationWarning", "error::celery.exceptions.CPendingDeprecationWarning"
)
DEPRECATIONS_ARE_ERRORS = """import warnings
warnings.simplefilter("error", DeprecationWarning)
warnings.simplefilter("error", PendingDeprecationWarning)
"""


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def is_a_quote(code):
    return code.startswith("# examples/")


def snippets(page):
    """The page's own Python. What it quotes from an example runs in that example's test."""
    return [code for code in blocks(page) if not is_a_quote(code)]


def waits_for_a_result(code):
    return ".get()" in code


def test_each_quote_is_in_the_example_that_it_names():
    quotes = [code.split("\n", 1) for page in ROOT.glob("docs/*.md") for code in blocks(page) if is_a_quote(code)]
    assert quotes
    for heading, code in quotes:
        assert code in (ROOT / heading.removeprefix("# ")).read_text()


#: For each page of reference, the public names that it must have.
PUBLIC_NAMES = {
    "reference": [
        *CLASS_OPTIONS,
        *LATER_CLASS_OPTIONS,
        *CALL_OPTIONS,
        *(f"lockable_{field.name}" for field in dataclasses.fields(Settings)),
        *(error.__name__ for error in vars(errors).values() if isinstance(error, type)),
    ],
    "commands": [*set(lockable.list_commands(None)) - {"web"}, *filter(str.islower, operations.__all__)],
    "monitoring": [*signals.__all__, *prometheus._GAUGES],
}


@pytest.mark.parametrize("page", PUBLIC_NAMES)
def test_the_reference_has_every_public_name(page):
    in_backticks = set(re.findall(r"`([\w-]+)", (ROOT / f"docs/{page}.md").read_text()))
    assert set(PUBLIC_NAMES[page]) - in_backticks == set()


def test_every_page_that_has_python_is_tested():
    tested = " ".join([WITHOUT_A_WORKER, SETTINGS, WITH_A_WORKER, ELSEWHERE]).split()
    assert {page.stem for page in ROOT.glob("docs/*.md") if snippets(page)} == set(tested)


def run_with_a_worker(site, files, calls):
    for name, code in files.items():
        (site.directory / name).write_text(code.replace("redis://localhost:6379/0", site.redis.url))
    site.start_worker(app="tasks")
    caller = site.spawn("caller", "-c", DEPRECATIONS_ARE_ERRORS + calls)
    assert caller.wait() == 0, caller.logs()


BOOK_IS_SERIAL = """
assert book.app.amqp.router.route({}, book.name)["queue"].name in book.app.conf.lockable_serial_queues
"""


def test_the_readme(celery_setup):
    (tasks,) = snippets("README.md")
    calls = "from tasks import *\nfor call in refresh.s(1), book.s(1), push.s(1, 2): call.delay().get(30)"
    run_with_a_worker(celery_setup, {"tasks.py": tasks}, calls + BOOK_IS_SERIAL)


def test_the_tutorial(celery_setup):
    config, tasks, *calls = snippets("docs/index.md")
    run_with_a_worker(celery_setup, {"celeryconfig.py": config, "tasks.py": tasks}, "".join(calls) + BOOK_IS_SERIAL)
    [kept] = wait_for(lambda: operations.failed(celery_setup.app, task="tasks.notify"))
    assert kept.error == "ConnectionError: the mail server is down"


def test_debounce_batches_newest_wins_and_joining(celery_setup):
    codes = filter(waits_for_a_result, snippets("docs/second-calls.md") + snippets("docs/task-locks.md"))
    tasks, calls = zip(*(code.rsplit("\n\n\n", 1) for code in codes), strict=True)
    assert len(calls) == 4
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
        if not waits_for_a_result(code):
            exec(code.replace("@app.task(", "@app.task(shared=False, "), names)
    for task in celery_setup.tasks.values():
        if isinstance(task, LockableTask):
            check_task(task)


def test_the_fenced_write_of_the_guarantees_keeps_both_writes_and_refuses_a_late_writer(celery_setup):
    (celery_setup.directory / "proj").mkdir()
    files = {"proj/tasks.py": "from tests.support.worker_app import app", "tasks.py": "from proj.books import *"}
    files["proj/books.py"] = snippets("docs/guarantees.md")[0]
    calls = """from tasks import *
for amount in 50, 70: book.delay("a", amount, 1).get(30)
assert isinstance(book.delay("taken over", 50, 1).get(30, propagate=False), LockLost)
"""
    with closing(sqlite3.connect(celery_setup.directory / "books.sqlite3", isolation_level=None)) as db:
        db.execute("CREATE TABLE books (account, total, fence)")
        db.execute("INSERT INTO books VALUES ('a', 0, 0), ('taken over', 0, 1 << 62)")
        run_with_a_worker(celery_setup, files, calls)
        assert db.execute("SELECT total FROM books").fetchall() == [(118,), (0,)]


def test_the_examples_and_the_manual_s_applications_use_nothing_that_is_deprecated(celery_setup):
    """Celery warns as it binds a task. The manual's other pages are checked by the other tests in this file."""
    folder = celery_setup.directory
    ignore = shutil.ignore_patterns("__main__.py", "manage.py", "django_shop", "demo")
    shutil.copytree(ROOT / "examples", folder / "examples_copy", ignore=ignore)
    for code in snippets("docs/beat.md") + snippets("docs/frameworks.md"):
        (folder / code.split()[1]).write_text(code)
    paths = [*folder.glob("*.py"), *folder.glob("examples_copy/*/*.py")]
    modules = [path.stem for path in paths] + ["examples.demo.tasks", "examples.demo.shop", "shop.tasks"]
    search = [str(path.parent) for path in paths] + [str(ROOT / "examples/django_shop")]
    code = f"""{DEPRECATIONS_ARE_ERRORS}
import importlib, os, sys
import django
from celery import Celery
sys.path += {search}
os.environ["DEMO_REDIS_URL"] = os.environ["REDIS_URL"] = {celery_setup.redis.url!r}
os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
django.setup()
for module in map(importlib.import_module, {modules}):
    for app in [value for value in vars(module).values() if type(value) is Celery]:
        print(*app.tasks)
"""
    process = celery_setup.spawn("importer", "-c", code)
    assert process.wait() == 0, process.logs()
    assert {"jobs.sync", "ledger.post", "examples.demo.tasks.post"} <= set(process.logs().split())
    assert "shop.tasks." in process.logs()


@pytest.mark.parametrize("page", SETTINGS.split())
def test_the_settings_on_a_page_are_accepted(page):
    for code in snippets(f"docs/{page}.md"):
        with Celery(broker="memory://", set_as_current=False) as app:
            exec(code, names := {"app": app})
            if settings := {name: value for name, value in names.items() if name.startswith(("lockable_", "broker_"))}:
                app.conf.update({"broker_url": "redis://broker.invalid"} | settings)
                assert runtime.store_for(app).keys.root.startswith(("lockable:", "{lockable}:"))
