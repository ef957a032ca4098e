"""The Celery app of every worker and producer. Its bodies and signal handlers write the history."""

import contextlib
import logging
import os
import pickle
import signal
import sys
import time
from pathlib import Path

from celery import Celery
from celery.exceptions import Reject, Retry
from celery.signals import task_received, worker_ready

from celery_lockable import Lock, LockableTask, LockLost, LockTimeout, RedisUnavailable, current_lease, signals
from tests.faults.workload import LOCK_WAIT, Plan
from tests.support.history import History

_TICK = 0.1

_config = Path(os.environ["SITE_CONFIG"])
PROCESS = _config.stem  # pool children share their worker's
history = History(_config.parent)
app = Celery("faults")
app.conf.update(pickle.loads(_config.read_bytes()))
app.set_default()
for _chatty in ("celery.app.trace", "celery.worker.strategy"):
    logging.getLogger(_chatty).setLevel(logging.WARNING)


class Planned(Exception):
    """A failure that the workload asked for."""


@contextlib.contextmanager
def recorded(number, attempt, fence, seconds):
    """Spend ``seconds``, then run the block. The ticks show how long a body that is killed still ran."""
    run, outcome = os.urandom(8).hex(), "cut"
    history.write(event="start", run=run, call=number, attempt=attempt, fence=fence, process=PROCESS, pid=os.getpid())
    try:
        for _ in range(int(seconds / _TICK)):
            time.sleep(_TICK)
            history.write(event="tick", run=run)
        if seconds:
            time.sleep(seconds % _TICK)
        yield
        outcome = "done"
    except (Planned, Retry, Reject) as error:
        outcome = "done" if isinstance(error, Planned) else "retry" if isinstance(error, Retry) else "retry unsent"
        raise
    finally:
        history.write(event="end", run=run, outcome=outcome)


def critical_section(number, plan):
    lock = Lock(plan.key, timeout=LOCK_WAIT)
    try:
        with lock if app.conf.lockable_enabled else contextlib.nullcontext():  # noqa: SIM117
            with recorded(number, None, lock.fence, plan.seconds):
                pass
    except LockTimeout:
        history.write(event="timeout", key=plan.key)
    except LockLost:
        pass  # lease_lost has recorded it


def work(self, number, fields):
    plan, lease, attempt = Plan(**fields), current_lease(), self.request.retries
    takes_lock = plan.kind == "lock in task"
    with recorded(number, attempt, lease and lease.fence, 0 if takes_lock else plan.seconds):
        if takes_lock:
            with contextlib.suppress(RedisUnavailable):
                critical_section(number, plan)
        if plan.ending == "raise":
            raise Planned
        if plan.ending == "retry" and not attempt:
            raise self.retry(countdown=number % 2 * 0.1)


for _name, _base in {"plain": app.Task, "lockable": LockableTask}.items():
    _common = {"base": _base, "bind": True, "throws": (Planned,), "shared": False, "lazy": False}
    app.task(name=_name, **_common)(work)
    app.task(name=f"{_name}_late", acks_late=True, reject_on_worker_lost=True, **_common)(work)


@task_received.connect
def record_receipt(request, **_):
    attempt = request.request_dict["retries"]
    history.write(event="received", call=request.args[0], attempt=attempt, id=request.id, process=PROCESS)


@worker_ready.connect
def log_stacks_on_request(**_):
    def log_stacks(*_):
        from gevent.util import print_run_info  # of threads and of greenlets

        print_run_info(file=sys.__stderr__)

    signal.signal(signal.SIGUSR2, log_stacks)


@signals.lease_lost.connect
def record_lost_lease(key, **_):
    history.write(event="lease_lost", key=key, process=PROCESS)
