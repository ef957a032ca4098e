"""The tasks and the ordinary code that use the package.

Version 0.1 runs them too, so newer names are looked up only when they are used.
"""

import asyncio
import contextlib
import time
import uuid
from functools import partial

from celery.exceptions import Retry

import celery_lockable
from celery_lockable import LockableTask, LockLost, LockTimeout, RedisUnavailable, current_lease, objects, signals
from tests.faults.app import OUTCOMES, PROCESS, Broken, app, attempt_of, end_as_planned, history, recorded, register
from tests.faults.workload import (
    BACK_OFF,
    BATCH_SIZE,
    BATCH_WAIT,
    BURST,
    KINDS,
    LOCK_WAIT,
    LONG_PERIOD,
    MOST_WAITING,
    OBJECTS,
    PERMITS,
    QUEUED,
    SUCCESS_PERIOD,
    Plan,
    call_in,
)

OUTCOMES[LockLost] = "gave in"


#: A model with a field for each type of shared object. Producers write through an instance, and the operator by its id.
Shop = type("Shop", (), {"id": 1} | {name: objects.Field(getattr(objects, name)) for name in OBJECTS})


def make_lock(mode, name, module=celery_lockable, **options):
    if mode == "semaphore":
        return module.Semaphore(name, PERMITS, **options)
    if mode in ("read", "write"):
        return getattr(module.ReadWriteLock(name, **options), mode)
    return module.Lock(name, **options) if mode == "lock" else module.RLock(name, **options)


def _take_again(number, name, fence):
    """Take an RLock that is held, and release it. The outer hold must outlast that."""
    if app.conf.lockable_enabled:
        with _reentry_recorded(number, fence) as note, make_lock("rlock", name, timeout=0) as again:
            note(again.fence)


@contextlib.contextmanager
def _reentry_recorded(number, fence):
    """``fence`` is the outer hold's, if that is known."""
    try:
        yield lambda inner: history.write(event="reentered", call=number, is_same_hold=fence in (None, inner))
    except LockTimeout:
        history.write(event="reentered", call=number, is_same_hold=False)


@contextlib.contextmanager
def _refusals_recorded(plan):
    try:
        yield
    except LockTimeout:
        history.write(event="timeout", key=plan.key)
    except LockLost:
        pass  # lease_lost has recorded it


def critical_section(number, plan):
    lock = make_lock(plan.mode, plan.key, timeout=LOCK_WAIT, renew=plan.renew)
    with _refusals_recorded(plan), lock if app.conf.lockable_enabled else contextlib.nullcontext():
        if plan.mode == "rlock":
            _take_again(number, plan.key, lock.fence)
        with recorded(number, None, lock.fence, plan.seconds):
            pass


def start_under_a_rate(number, plan):
    """Wait for one turn, and then ask for more than a burst allows."""
    for timeout in (LOCK_WAIT / 2, *[0] * (BURST + 1)):
        rate = celery_lockable.RateLimit(plan.rate_name, plan.rate, burst=BURST, timeout=timeout)
        with _refusals_recorded(plan), rate if app.conf.lockable_enabled else contextlib.nullcontext():  # noqa: SIM117
            with recorded(number, None, None, 0):
                pass
    if plan.ending == "back off":
        _back_off(number, rate)


def _back_off(number, task_or_rate):
    """A task's ``back_off`` raises, as ``retry`` does. A rate's returns."""
    note = partial(history.write, event="backed_off", call=number, since=time.time(), process=PROCESS)
    try:
        task_or_rate.back_off(BACK_OFF)
    except Retry:
        note()
        raise
    note()


async def critical_section_in_asyncio(number, plan):
    """Two tasks want the lock. The second is cancelled wherever it has got to when the first is done."""

    async def hold():
        lock = make_lock(plan.mode, plan.key, celery_lockable.aio, timeout=LOCK_WAIT, renew=plan.renew)
        with _refusals_recorded(plan):
            async with lock if app.conf.lockable_enabled else contextlib.nullcontext():
                if plan.mode == "rlock" and app.conf.lockable_enabled:
                    with _reentry_recorded(number, lock.fence) as note:
                        async with make_lock("rlock", plan.key, celery_lockable.aio, timeout=0) as again:
                            note(again.fence)
                with recorded(number, None, lock.fence, 0):
                    await asyncio.sleep(plan.seconds)

    first, second = asyncio.create_task(hold()), asyncio.create_task(hold())
    await asyncio.wait([first])
    second.cancel()
    for outcome in await asyncio.gather(first, second, return_exceptions=True):
        if isinstance(outcome, Exception):
            raise outcome


def _report_cost(task, number, plan):
    report = partial(history.write, call=number, report=uuid.uuid4().hex)
    report(event="reporting", process=PROCESS)
    task.report_cost(plan.actual)
    report(event="reported")


def work(self, number, fields):
    plan, lease = Plan(**fields), current_lease()
    attempt, takes_lock = attempt_of(number, plan, self.request), plan.kind == "lock in task"
    for name in (name for mode, name in plan.listed if mode == "rlock"):
        with contextlib.suppress(LockLost):  # lease_lost has recorded it
            _take_again(number, name, None)
    checks = {"on_tick": lease.check} if lease and KINDS[plan.kind].replaces == "running" else {}
    with recorded(number, attempt, lease and lease.fence, 0 if takes_lock else plan.seconds, **checks):
        if takes_lock:
            with contextlib.suppress(RedisUnavailable):
                critical_section(number, plan)
        if plan.actual:
            _report_cost(self, number, plan)
        if plan.ending == "fail" and not attempt:
            raise Broken(number)
        if plan.ending == "back off" and not attempt:
            history.release(f"back-off-{number}")
            _back_off(number, self)
        end_as_planned(self, number, plan)
    return number


def work_on_a_batch(self, key, items):
    (number, plan), lease = call_in((key, items)), current_lease()
    batch = {"id": self.request.id, "items": [item[:2] for item in items]}
    with recorded(number, self.request.retries, lease and lease.fence, plan.seconds, **batch):
        end_as_planned(self, number, plan)


def run_limits(self, number, fields):
    plan = Plan(**fields)
    rates = (
        [celery_lockable.RateLimit(plan.rate_name, plan.rate, burst=plan.burst, cost=plan.cost)] if plan.rate else []
    )
    return rates + [make_lock(mode, name) for mode, name in plan.listed]


@signals.lease_lost.connect
def record_lost_lease(key, **_):
    history.write(event="lease_lost", key=key, process=PROCESS)


register("plain", work)
register("lockable", work, base=LockableTask)
if hasattr(signals, "call_joined"):
    register("limited", work, base=LockableTask, run_limits=run_limits)
    register("joining", work, base=LockableTask, lock_until="finished", on_locked="join", ignore_result=False)
    _once = {"lock_until": "succeeded", "lock_period": SUCCESS_PERIOD, "lock_ignore": ["number", "fields"]}
    register("succeeding", work, base=LockableTask, ignore_result=False, **_once)
    register("keeping", work, base=LockableTask, keep_failed=3600)
    register("discarding", work, base=LockableTask, keep_failed=3600)
    register("self_locking", work, base=LockableTask, lock_until="finished", lock_key="sent-0", lock_period=QUEUED)
    register("unlocking", work, base=LockableTask, lock_until="finished", lock_key="unlocked-0")
    register("self_laning", work, base=LockableTask, concurrency_key="sent to lane-0")
    register("bypassing", work, base=LockableTask, lock_period=LONG_PERIOD, lock_key="long period-0")
    register("delivered_once", work, base=LockableTask, concurrency_key="one delivery-0", max_deliveries=1)
    register("pausing", work, base=LockableTask, concurrency_key="pausing-0", concurrency_on_failure="pause")
    _bounds = {"concurrency_max_waiting": MOST_WAITING, "max_deliveries": 1000}
    register("bounded", work, base=LockableTask, concurrency_key="bounded-0", **_bounds)
    register(
        "batching", work_on_a_batch, base=LockableTask, batch_arg="items", batch_size=BATCH_SIZE, batch_wait=BATCH_WAIT
    )

    @signals.call_joined.connect
    def record_holder(task_id, holder_id, **_):
        history.write(event="joined", id=task_id, holder=holder_id)

    @signals.lane_lost.connect
    def record_lost_lane(key, **_):
        history.write(event="lane_lost", key=key)
