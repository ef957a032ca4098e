"""A call that has finished does not run again because its worker's loop hangs before it has told Redis."""

import pytest

from tests.support.waiting import wait_for

HANGING = """
import time
from celery_lockable.worker import watchdog
from celery_lockable.worker.submission import PoolSubmission
from celery_lockable.worker.taker import Taker
from tests.support.history import History
from tests.support.worker_app import app

report, watchdog._ALLOWANCE = Taker.report, 0

def hang(*_):
    History(".").write(hung=True)
    time.sleep(600)
"""
MOMENTS = {
    "before it hears of the end": "PoolSubmission._stopped = hang",
    "with the report in hand": "Taker.report = lambda *args: hang(report(*args))",
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_finished_call_does_not_run_again_when_the_loop_hangs(celery_setup, moment):
    (celery_setup.directory / "hanging.py").write_text(HANGING + MOMENTS[moment])
    celery_setup.start_worker(app="hanging", pool="threads")
    task, history = celery_setup.tasks["laned_late"], celery_setup.history
    task.apply_async(("k", "first"), ignore_result=True)
    wait_for(lambda: history.events("hung"))
    celery_setup.start_worker(pool="threads")
    assert task.delay("k", "second").get(30) == "second"
    assert history.labels() == ["first", "second"]
