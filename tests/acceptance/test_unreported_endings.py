"""A call that has finished does not run again because its worker hangs, or is slow, before it has told Redis."""

import pytest

from tests.support.site import LEASE
from tests.support.waiting import stays, wait_for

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
#: Under gevent, any greenlet can run while an acknowledgement is on its way. This one never lets the others run again.
HANGING_IN_AN_ACK = """
import ctypes
from kombu.message import Message

def hang_all_greenlets(*_, **__):
    History(".").write(hung=True)
    while True:
        ctypes.CDLL(None).usleep(50_000)

Message.ack = hang_all_greenlets
"""
MOMENTS = {
    "before it hears of the end": ("threads", "PoolSubmission._stopped = hang"),
    "with the report in hand": ("threads", "Taker.report = lambda *args: hang(report(*args))"),
    "as gevent acknowledges it": ("gevent", HANGING_IN_AN_ACK),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_finished_call_does_not_run_again_when_the_loop_hangs(celery_setup, moment):
    pool, patch = MOMENTS[moment]
    (celery_setup.directory / "hanging.py").write_text(HANGING + patch)
    celery_setup.start_worker(app="hanging", pool=pool)
    task, history = celery_setup.tasks["laned_late"], celery_setup.history
    task.apply_async(("k", "first"), ignore_result=True)
    wait_for(lambda: history.events("hung"))
    celery_setup.start_worker(pool="threads")
    assert task.delay("k", "second").get(30) == "second"
    assert history.labels() == ["first", "second"]


def test_a_call_past_its_time_limit_does_not_run_again_when_the_loop_hangs(celery_setup):
    (celery_setup.directory / "hanging.py").write_text(HANGING + "PoolSubmission.await_death = hang")
    celery_setup.start_worker(app="hanging", pool="prefork")
    task, history = celery_setup.tasks["laned_late"], celery_setup.history
    task.apply_async(("k", "first"), {"hold": "never"}, ignore_result=True, time_limit=2)
    wait_for(lambda: history.events("hung"))
    celery_setup.start_worker(pool="prefork")
    history.release("never")
    assert task.delay("k", "second").get(30) == "second"
    assert history.labels() == ["first", "second"]


LATE_REPORT = """
import threading
from celery_lockable.worker.taker import Taker
from tests.support.history import History
from tests.support.waiting import wait_for
from tests.support.worker_app import app

report = Taker.report

def report_when_released(*args):
    History(".").write(ended=True)
    wait_for(lambda: History(".").is_released("report"), 120)
    report(*args)

Taker.report = lambda *args: threading.Thread(target=report_when_released, args=args).start()
"""


def test_a_finished_call_does_not_run_again_however_long_its_report_takes(celery_setup):
    (celery_setup.directory / "late.py").write_text(LATE_REPORT)
    worker = celery_setup.start_worker(app="late", pool="threads")
    task, history = celery_setup.tasks["laned_late"], celery_setup.history
    task.apply_async(("k", "first"), ignore_result=True)
    wait_for(lambda: history.events("ended"))
    stays(lambda: history.labels() == ["first"], 2 * LEASE)
    history.release("report")
    assert task.delay("k", "second").get(30) == "second"
    assert history.labels() == ["first", "second"]
    assert "Lost the lease" not in worker.logs()
