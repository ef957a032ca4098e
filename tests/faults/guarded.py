"""The tasks and the ordinary code that use the package.

The first release runs them too, so newer names are looked up only when they are used.
"""

import asyncio
import contextlib

import celery_lockable
from celery_lockable import LockableTask, LockLost, LockTimeout, RedisUnavailable, current_lease, signals
from tests.faults.app import OUTCOMES, PROCESS, app, end_as_planned, history, recorded, register
from tests.faults.workload import BURST, KINDS, LOCK_WAIT, PERMITS, Plan

OUTCOMES[LockLost] = "gave in"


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
        end_as_planned(self, number, plan)
    return number


def run_limits(self, number, fields):
    plan = Plan(**fields)
    rates = [celery_lockable.RateLimit(plan.key, plan.rate, burst=BURST)] if plan.rate else []
    return rates + [make_lock(mode, name) for mode, name in plan.listed]


@signals.lease_lost.connect
def record_lost_lease(key, **_):
    history.write(event="lease_lost", key=key, process=PROCESS)


register("plain", work)
register("lockable", work, base=LockableTask)
if hasattr(signals, "call_joined"):
    register("limited", work, base=LockableTask, run_limits=run_limits)
    register("joining", work, base=LockableTask, lock_until="finished", on_locked="join", ignore_result=False)

    @signals.call_joined.connect
    def record_holder(task_id, holder_id, **_):
        history.write(event="joined", id=task_id, holder=holder_id)

    @signals.lane_lost.connect
    def record_lost_lane(key, **_):
        history.write(event="lane_lost", key=key)
