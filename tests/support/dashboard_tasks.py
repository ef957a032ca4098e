"""Tasks for the dashboard's tests. ``celery -A tests.support.dashboard_app`` has them beside the usual test tasks."""

import time

from celery_lockable import Lock, LockableTask
from tests.support.history import History
from tests.support.limited_tasks import add_limited_tasks

APP = "tests.support.dashboard_app"


def add_dashboard_tasks(app, directory):
    add_limited_tasks(app, directory)
    history, work = History(directory), type(app.tasks["plain"]).run

    def add(name, body, **options):
        app.task(name=name, bind=True, shared=False, lazy=False, **options)(body)

    def deploy(self, key):
        with Lock("deploy"):
            work(self, key, hold=key)

    def stumble(self, key):
        """Retry twice, and then hold. The first attempt holds too."""
        work(self, key, f"{key} {self.request.retries}", hold=f"{key} {self.request.retries}")
        if self.request.retries < 2:
            raise self.retry(countdown=0.1)

    add("deploy", deploy)
    add("stumbling_locked", stumble, base=LockableTask, lock_until="finished", lock_key="{key}")
    add("stumbling_laned", stumble, base=LockableTask, concurrency_key="{key}")
    add("hook", work, base=LockableTask, concurrency_key="hook:{key}", keep_failed=600)
    add("book", work, base=LockableTask, concurrency_key="books:{key}", concurrency_on_failure="pause")

    @app.task(name="held_errback", shared=False, lazy=False)
    def held_errback(request, error, traceback):
        """Hold up the purge that calls it, until the test releases the call's label."""
        history.write(errback=request.id)
        while not history.is_released(request.args[1]):
            time.sleep(0.02)
