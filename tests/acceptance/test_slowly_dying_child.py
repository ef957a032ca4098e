"""A dying child's pipes close before its exit can be collected, so prefork's one look for it can come too soon."""

#: The first task's child closes its pipes, and exits a moment later. Prefork's regular search is put off.
DYING_SLOWLY = """
import os, time
from celery import signals
from celery.concurrency.asynpool import AsynPool
from tests.support.worker_app import app

AsynPool.timers = property(lambda self: {self.maintain_pool: 600})

@signals.task_prerun.connect
def die_slowly(args, **_):
    if "first" in args:
        os.closerange(3, 1024)
        time.sleep(0.3)
        os._exit(1)
"""


def test_its_lane_moves_on_without_waiting_for_preforks_regular_search(celery_setup):
    (celery_setup.directory / "dying.py").write_text(DYING_SLOWLY)
    celery_setup.start_worker(app="dying", concurrency=1)
    task = celery_setup.tasks["laned"]
    first, second = task.delay("k", "first"), task.delay("k", "second")
    assert second.get(20) == "second"
    assert first.state == "FAILURE"
