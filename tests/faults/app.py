"""The Celery app of every worker and producer, with its plain tasks. Its bodies and signal handlers write the history.

It does not import the package, so that a control run can use it. guarded.py adds the rest.
"""

import contextlib
import ctypes
import logging
import os
import pickle
import signal
import sys
import time
from pathlib import Path

from celery import Celery
from celery.exceptions import Ignore, Reject, Retry
from celery.signals import task_failure, task_received, task_success, worker_process_init, worker_ready
from kombu.exceptions import OperationalError

from tests.faults.heartbeat import start_heartbeat
from tests.faults.workload import HANG, KINDS, call_in
from tests.support.history import History

_TICK = 0.1

_config = Path(os.environ["SITE_CONFIG"])
PROCESS, _MAIN_PID = _config.stem, os.getpid()  # pool children share their worker's
history = History(_config.parent)
SETTINGS = pickle.loads(_config.read_bytes())
app = Celery("faults")
app.conf.update(SETTINGS)
app.set_default()
for _chatty in ("celery.app.trace", "celery.worker.strategy"):
    logging.getLogger(_chatty).setLevel(logging.WARNING)
start_heartbeat(history, PROCESS)


class Planned(Exception):
    """A failure that the workload asked for."""


class Broken(Planned):
    """A failure that lasts until the operator has put its cause right."""


#: How a body ended, by the class of what it raised.
OUTCOMES = {Broken: "failed", Planned: "done", Retry: "retry", Reject: "retry unsent", OperationalError: "retry unsent"}
OUTCOMES[Ignore] = "retry"  # self.replace has sent the next attempt


@contextlib.contextmanager
def recorded(number, attempt, fence, seconds, on_tick=lambda: None, **batch):
    """Spend ``seconds``, then run the block. The ticks show how long a body that is killed still ran."""
    run, outcome = os.urandom(8).hex(), "cut"
    where = {"process": PROCESS, "pid": os.getpid()}
    history.write(event="start", run=run, call=number, attempt=attempt, fence=fence, **where, **batch)
    try:
        for _ in range(int(seconds / _TICK)):
            time.sleep(_TICK)
            history.write(event="tick", run=run)
            on_tick()
        if seconds:
            time.sleep(seconds % _TICK)
        yield
        outcome = "done"
    except tuple(OUTCOMES) as error:
        outcome = next(name for kind, name in OUTCOMES.items() if isinstance(error, kind))
        raise
    finally:
        history.write(event="end", run=run, outcome=outcome)


def attempt_of(number, plan, request):
    """A back-off, a replay and a resume spend no retry, so a file notes that the call has had one."""
    if plan.ending == "fail":
        return int(history.is_released(f"put-right-{request.get('id')}"))
    if plan.ending == "back off":
        return int(history.is_released(f"back-off-{number}"))
    return request.get("replaced_task_nesting" if plan.ending == "replace" else "retries")


def end_as_planned(task, number, plan):
    if plan.ending == "raise":
        raise Planned(number)
    if plan.ending == "retry" and not task.request.retries:
        raise task.retry(countdown=plan.pause)
    if plan.ending == "replace" and not task.request.replaced_task_nesting:
        task.replace(task.si(*task.request.args).set(**plan.options | {"countdown": None}))


def plain_work(self, *arguments):
    number, plan = call_in(arguments)
    with recorded(number, self.request.retries, None, plan.seconds):
        end_as_planned(self, number, plan)
    return number


def register(name, body, **options):
    """Each task comes with an early and with a late acknowledgement."""
    options = {"bind": True, "throws": (Planned,), "shared": False, "lazy": False} | options
    app.task(name=name, **options)(body)
    app.task(name=f"{name}_late", acks_late=True, reject_on_worker_lost=True, **options)(body)


@task_received.connect
def record_receipt(request, **_):
    number, plan = call_in(request.args)
    attempt = attempt_of(number, plan, request.request_dict)
    history.write(event="received", call=number, attempt=attempt, id=request.id, process=PROCESS)


@task_success.connect
def record_a_steps_success(sender, **_):
    """By now Celery has sent the next step of a chain, or told the chord."""
    number, plan = call_in(sender.request.args)
    if plan.workflow:
        history.write(event="succeeded", call=number, pid=os.getpid())


@task_failure.connect
def record_a_visible_failure(args, exception, **_):
    """By now the result backend has it."""
    number, plan = call_in(args)
    if isinstance(exception, Planned) and KINDS[plan.kind].until == "succeeded":
        history.write(event="failure_stored", call=number)


@worker_process_init.connect
def start_a_childs_heartbeat(**_):
    if os.getpid() != _MAIN_PID:  # the solo pool sends this signal too
        start_heartbeat(history, PROCESS, is_child=True)


@worker_ready.connect
def log_stacks_on_request(**_):
    def log_stacks(*_):
        from gevent.util import print_run_info  # of threads and of greenlets

        print_run_info(file=sys.__stderr__)

    signal.signal(signal.SIGUSR2, log_stacks)


@worker_ready.connect
def hang_on_request(sender, **_):
    """The worker's loop blocks in a C call, as in a user's signal handler that waits for a dead database."""
    requests = []
    signal.signal(signal.SIGUSR1, lambda *_: requests.append(time.monotonic() + HANG))

    def hang():
        while requests and time.monotonic() < requests[-1]:
            ctypes.CDLL(None).usleep(50_000)

    sender.timer.call_repeatedly(0.2, hang)


if app.conf.is_control_run:
    register("plain", plain_work)
else:
    import tests.faults.guarded  # noqa: F401
