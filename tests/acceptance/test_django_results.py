"""With django-celery-results on PostgreSQL, our threads give their connections back as a task does."""

import django
import pytest

from tests.support.postgres import Postgres
from tests.support.waiting import wait_for

SETTINGS = """
SECRET_KEY, USE_TZ, INSTALLED_APPS = "k", True, ["django_celery_results"]
DATABASES = {{"default": {{
    "ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1", "PORT": {port}, "USER": "tests", "NAME": "postgres",
    "OPTIONS": {{"application_name": "site", **{options}}},
}}}}
"""

PROJECT = """
import os
os.environ["DJANGO_SETTINGS_MODULE"] = "site_settings"
import django
from django.db import connection
from celery_lockable import signals
from tests.support.history import History
from tests.support.worker_app import app

django.setup()

def query(name):
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
    History(".").write(queried=name)

@app.task(name="querying_errback")
def querying_errback(request, error, traceback):
    query(request.id)

signals.lease_lost.connect(lambda **_: query("lease_lost"), weak=False)
"""

MIGRATE = "import project, django.core.management as m; m.call_command('migrate')"

#: The dashboard serves from threads that Django knows nothing of. There are more changes than pooled connections.
OPERATING = """
from concurrent.futures import ThreadPoolExecutor
from project import app
from celery_lockable import operations

app.tasks["laned"].delay("lane")
for change in [lambda call: operations.purge(app, "lane"), lambda call: operations.cancel(app, call.id)] * 3:
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(change, app.tasks["laned"].delay("lane")).result()
"""

needs_a_pool = pytest.mark.skipif(django.VERSION < (5, 1), reason="Django has a pool from 5.1 on")
POOL = {"pool": {"min_size": 2, "timeout": 10}}


@pytest.fixture
def database(celery_setup):
    server = Postgres(celery_setup.directory)
    yield server
    server.teardown()


def set_up(site, database, options):
    (site.directory / "site_settings.py").write_text(SETTINGS.format(port=database.port, options=options))
    (site.directory / "project.py").write_text(PROJECT)
    run(site, "migrate", MIGRATE)


def run(site, name, program):
    (site.directory / f"{name}.py").write_text(program)
    process = site.spawn(name, f"{name}.py", config={"result_backend": "django-db"})
    assert process.wait() == 0, process.logs()


def is_recorded(database, result, state):
    sql = "SELECT status FROM django_celery_results_taskresult WHERE task_id = %s"
    wait_for(lambda: database.query(sql, result.id) == [(state,)], what=state)


def queried(site):
    return [event["queried"] for event in site.history.events("queried")]


def test_each_ending_is_recorded_after_the_database_drops_its_connections(celery_setup, database):
    site, app, tasks, history = celery_setup, celery_setup.app, celery_setup.tasks, celery_setup.history
    set_up(site, database, {})
    errback = {"link_error": app.signature("querying_errback")}
    site.wait_until_listening(site.start_worker(app="project", result_backend="django-db"))
    is_recorded(database, tasks["period"].apply_async(lock=300), "SUCCESS")
    tasks["laned"].apply_async(("stalled",), queue="unread")

    for lane in ("first", "second"):
        doomed = site.start_worker("-Q", lane, pool="threads")
        skipped = app.send_task("period", **errback)
        lost = tasks["laned"].apply_async((lane,), {"hold": "never"}, queue=lane, **errback)
        history.started(lane)
        doomed.kill()
        revoked = tasks["laned"].apply_async(("stalled",), **errback)
        revoked.revoke()
        for result, state in ((skipped, "FAILURE"), (revoked, "REVOKED"), (lost, "FAILURE")):
            is_recorded(database, result, state)
            wait_for(lambda result=result: result.id in queried(site), what="the errback's query")

        before = len(queried(site))
        unlocked = tasks["finished"].delay(f"{lane} lock", hold=lane)
        history.started(f"{lane} lock")
        site.redis.redis.delete(*site.redis.redis.keys("lockable*finished:*"))
        wait_for(lambda before=before: "lease_lost" in queried(site)[before:], what="the receiver's query")
        history.release(lane)
        is_recorded(database, unlocked, "SUCCESS")
        database.drop_connections()


@needs_a_pool
def test_purges_and_cancels_from_threads_leak_no_pooled_connection(celery_setup, database):
    set_up(celery_setup, database, POOL)
    run(celery_setup, "operating", OPERATING)
    assert database.query("SELECT status FROM django_celery_results_taskresult") == [("REVOKED",)] * 6


@needs_a_pool
def test_a_new_child_shares_no_pooled_connection_with_our_threads(celery_setup, database):
    site, app = celery_setup, celery_setup.app
    set_up(site, database, POOL)
    worker = site.start_worker(app="project", concurrency=1, result_backend="django-db", worker_max_tasks_per_child=1)
    is_recorded(database, site.tasks["period"].apply_async(lock=300), "SUCCESS")
    for _ in range(2):
        skipped = app.send_task("period", link_error=app.signature("querying_errback"))
        wait_for(lambda skipped=skipped: skipped.id in queried(site), what="the errback's query")
        for _ in range(2):  # the second runs in a child that was forked after the errback
            is_recorded(database, site.tasks["plain"].delay(), "SUCCESS")
    assert "OperationalError" not in worker.logs()
