"""The Celery app of every worker and producer. Its bodies and signal handlers write the history.

The first release runs it too, so newer names are looked up only when they are used.
"""

import asyncio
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
from celery.exceptions import Reject, Retry
from celery.signals import task_received, worker_ready

import celery_lockable
from celery_lockable import LockableTask, LockLost, LockTimeout, RedisUnavailable, current_lease, signals
from tests.faults.workload import BURST, HANG, KINDS, LOCK_WAIT, PERMITS, Plan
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


_OUTCOMES = {Planned: "done", Retry: "retry", Reject: "retry unsent", LockLost: "gave in"}


@contextlib.contextmanager
def recorded(number, attempt, fence, seconds, on_tick=lambda: None):
    """Spend ``seconds``, then run the block. The ticks show how long a body that is killed still ran."""
    run, outcome = os.urandom(8).hex(), "cut"
    history.write(event="start", run=run, call=number, attempt=attempt, fence=fence, process=PROCESS, pid=os.getpid())
    try:
        for _ in range(int(seconds / _TICK)):
            time.sleep(_TICK)
            history.write(event="tick", run=run)
            on_tick()
        if seconds:
            time.sleep(seconds % _TICK)
        yield
        outcome = "done"
    except tuple(_OUTCOMES) as error:
        outcome = _OUTCOMES[type(error)]
        raise
    finally:
        history.write(event="end", run=run, outcome=outcome)


def make_lock(mode, name, module=celery_lockable, **options):
    if mode == "semaphore":
        return module.Semaphore(name, PERMITS, **options)
    return module.Lock(name, **options) if mode == "lock" else getattr(module.ReadWriteLock(name, **options), mode)


@contextlib.contextmanager
def _refusals_recorded(plan):
    try:
        yield
    except LockTimeout:
        history.write(event="timeout", key=plan.key)
    except LockLost:
        pass  # lease_lost has recorded it


def critical_section(number, plan):
    lock = make_lock(plan.mode, plan.key, timeout=LOCK_WAIT)
    with _refusals_recorded(plan), lock if app.conf.lockable_enabled else contextlib.nullcontext():  # noqa: SIM117
        with recorded(number, None, lock.fence, plan.seconds):
            pass


async def critical_section_in_asyncio(number, plan):
    """Two tasks want the lock. The second is cancelled wherever it has got to when the first is done."""

    async def hold():
        lock = make_lock(plan.mode, plan.key, celery_lockable.aio, timeout=LOCK_WAIT)
        with _refusals_recorded(plan):
            async with lock if app.conf.lockable_enabled else contextlib.nullcontext():
                with recorded(number, None, lock.fence, 0):
                    await asyncio.sleep(plan.seconds)

    first, second = asyncio.create_task(hold()), asyncio.create_task(hold())
    await asyncio.wait([first])
    second.cancel()
    for outcome in await asyncio.gather(first, second, return_exceptions=True):
        if isinstance(outcome, Exception):
            raise outcome


def work(self, number, fields):
    plan, lease, attempt = Plan(**fields), current_lease(), self.request.retries
    takes_lock = plan.kind == "lock in task"
    checks = {"on_tick": lease.check} if lease and KINDS[plan.kind].replaces == "running" else {}
    with recorded(number, attempt, lease and lease.fence, 0 if takes_lock else plan.seconds, **checks):
        if takes_lock:
            with contextlib.suppress(RedisUnavailable):
                critical_section(number, plan)
        if plan.ending == "raise":
            raise Planned(number)
        if plan.ending == "retry" and not attempt:
            raise self.retry(countdown=number % 2 * 0.1)
    return number


def run_limits(self, number, fields):
    plan = Plan(**fields)
    rates = [celery_lockable.RateLimit(plan.key, plan.rate, burst=BURST)] if plan.rate else []
    return rates + [make_lock(mode, name) for mode, name in plan.listed]


_TASKS = {"plain": {"base": app.Task}, "lockable": {}}
if hasattr(signals, "call_joined"):
    _TASKS["limited"] = {"run_limits": run_limits}
    _TASKS["joining"] = {"lock_until": "finished", "on_locked": "join", "ignore_result": False}

    @signals.call_joined.connect
    def record_holder(task_id, holder_id, **_):
        history.write(event="joined", id=task_id, holder=holder_id)

    @signals.lane_lost.connect
    def record_lost_lane(key, **_):
        history.write(event="lane_lost", key=key)


for _name, _options in _TASKS.items():
    _common = {"base": LockableTask, "bind": True, "throws": (Planned,), "shared": False, "lazy": False} | _options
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


@worker_ready.connect
def hang_on_request(sender, **_):
    """The worker's loop blocks in a C call, as in a user's signal handler that waits for a dead database."""
    requests = []
    signal.signal(signal.SIGUSR1, lambda *_: requests.append(time.monotonic() + HANG))

    def hang():
        while requests and time.monotonic() < requests[-1]:
            ctypes.CDLL(None).usleep(50_000)

    sender.timer.call_repeatedly(0.2, hang)


@signals.lease_lost.connect
def record_lost_lease(key, **_):
    history.write(event="lease_lost", key=key, process=PROCESS)
