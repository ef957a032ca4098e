"""Tasks that show what Celery makes of a call. ``watched_app`` has them beside all the other test tasks."""

from functools import partial

from celery_lockable import LockableTask, operations
from tests.support import second_call_tasks
from tests.support.limited_tasks import add_limited_tasks
from tests.support.tasks import LATE

LANED = {"base": LockableTask, "concurrency_key": "{key}"}
TASKS = {"laned_at_5_a_second": LANED | {"rate_limit": "5/s"}, "dies_before_telling_its_chord": LANED | LATE}


def add_tasks(app):
    for name, options in TASKS.items():
        app.task(name=name, bind=True, shared=False, lazy=False, **options)(type(app.tasks["plain"]).run)

    @app.task(name="has_a_broken_hook", shared=False, lazy=False, on_failure=lambda *_: 1 / 0)
    def has_a_broken_hook():
        raise ValueError

    @app.task(name="retries_later", bind=True, shared=False, lazy=False, **LANED, **LATE)
    def retries_later(self, key, countdown, **script):
        if not self.request.retries:
            raise self.retry(countdown=countdown)
        return type(app.tasks["plain"]).run(self, key, **script)


def watched(celery_setup):
    """Give the site every test task. Its workers use threads, which start quickly, unless the test says otherwise."""
    site = celery_setup.worker_cluster.site
    add_limited_tasks(site.app, site.directory)
    second_call_tasks.add_tasks(site.app)
    add_tasks(site.app)
    site.start_worker = partial(site.start_worker, app="tests.support.watched_app", pool="threads")
    return celery_setup


def store(signature, lane):
    """Send a call that waits in Redis and has no message in the broker, so that a worker must take it."""
    operations.pause(signature.app, lane=lane)
    result = signature.apply_async(concurrency_key=lane)
    operations.resume(signature.app, lane=lane)
    return result


def count_messages(site, queue):
    with site.app.connection_for_read() as broker:
        return site.app.amqp.queues[queue](broker.default_channel).queue_declare().message_count
