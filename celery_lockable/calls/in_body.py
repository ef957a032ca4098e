"""What a running body does about its run limits: it backs off, reports its cost, or if eager waits for them itself."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from time import sleep

from celery.exceptions import Reject, Retry

from celery_lockable import runtime, tracing, values
from celery_lockable.calls.class_checks import check_task
from celery_lockable.calls.options import CallOptions
from celery_lockable.compat.types import Task
from celery_lockable.errors import ConfigurationError, RedisUnavailable, TooManyDeliveries
from celery_lockable.limits.delivery_counts import count_of, max_deliveries_of
from celery_lockable.limits.running import current_grant, holds
from celery_lockable.locks import Lock, ReadWriteLock, RLock, Semaphore
from celery_lockable.locks.rates import need_of_rate
from celery_lockable.locks.retry_after import seconds_to_back_off
from celery_lockable.model.header import HEADER, Header, LanePart
from celery_lockable.model.run_limits import RunLimit
from celery_lockable.rate_limit import RateLimit, correct_cost
from celery_lockable.scheduler import Scheduler
from celery_lockable.scheduler.additions import FREE_BACK_OFFS
from celery_lockable.store.commands import T

logger = logging.getLogger(__name__)


class BackOff(Retry):  # type: ignore[misc]
    """Ends a body that backs off. Celery takes it for a retry already sent, so ``autoretry_for`` lets it through."""


class _BackOffInPlace(BackOff):
    """A back-off that sent no new message, so :func:`requeue_after_back_off` must requeue the current one."""


def back_off(task: Task, given: object, name: str | None) -> Exception:
    """Stop the task's rates or its lane, have this attempt run again, and return the exception that ends the body."""
    check_task(task)
    request, options = task.request, CallOptions.of_running(task)
    rates = [limit for limit in options.run_limits() if limit.rate]
    header = Header.decode(request.get(HEADER), task.name, request.id)
    lane = None if rates or name is not None else header.lane if header else options.lane()
    if not lane:
        rates = _choose_rates(options, rates, name, "back_off", ", and no concurrency_key" * (name is None))
    seconds = seconds_to_back_off(given, f"the task {task.name}")
    # Only a call that the scheduler has started is in its lane.
    is_noted = bool(rates or holds("lane")) and _stop_starts(task, rates, lane, seconds)
    words = f"Backing off for {seconds:g}s"
    if not (request.called_directly or request.is_eager):
        # On a serial queue, a new message would lose its place.
        if is_noted and rates and task.acks_late and holds("serial queue"):
            with suppress(RedisUnavailable):
                store = runtime.store_for(task.app)
                store.run(count_of(store, vars(request)).end())
                return _BackOffInPlace(words, when=seconds)
        _check_count(task, header)
        # The rate or the lane holds the call back, so it needs no countdown, which would keep it in a worker.
        again = task.signature_from_request(request, retries=request.retries)
        again.apply_async(countdown=None if is_noted else seconds)
        tracing.keep_check_in_open(task)
    elif request.is_eager and not is_noted:
        sleep(seconds)
    return BackOff(words, when=seconds)


def _check_count(task: Task, header: Header | None) -> None:
    """Raise TooManyDeliveries if this attempt has backed off too often for its ``max_deliveries``."""
    starts, most = header.back_offs + 1 if header else 1, max_deliveries_of(task)
    if most and starts >= most and starts > FREE_BACK_OFFS:
        raise TooManyDeliveries(f"{task.name}[{task.request.id}] has started {starts} times, and each time backed off")


def requeue_after_back_off(step: Callable[[], T]) -> T:
    """Run ``step``, and turn a back-off in place into Reject. Raised in the body, ``autoretry_for`` would catch it."""
    try:
        return step()
    except _BackOffInPlace as error:
        raise Reject(error.message, requeue=True) from None


def _stop_starts(task: Task, rates: list[RunLimit], lane: LanePart | None, seconds: float) -> bool:
    """Stop all starts under these rates, or in the lane, for ``seconds``. Return whether Redis knows of that."""
    if not runtime.settings_for(task.app).enabled:
        return False
    store = runtime.store_for(task.app)
    try:
        if lane:
            store.run(Scheduler(store).back_off_lane(lane.key, seconds))
        for rate in rates:
            store.run(Scheduler(store).back_off(rate.name, seconds))
    except RedisUnavailable as error:
        logger.warning("Only this call of %s backs off, as the others cannot be told. %s", task.name, error)
        return False
    return True


def report_cost(task: Task, actual: object, name: str | None) -> None:
    """Correct the call's cost at one rate. A direct call has taken no limits, so it has nothing to correct."""
    check_task(task)
    units, request, grant = values.cost(actual, "the reported cost"), task.request, current_grant(task)
    options = CallOptions.of_running(task)
    counted = grant.rates if grant else []
    rates = _choose_rates(options, counted or [it for it in options.run_limits() if it.rate], name, "report_cost")
    rate, *others = [it for it in rates if it.cost is not None] or rates
    if others:
        names = " and ".join(repr(it.name) for it in (rate, *others))
        raise ConfigurationError(f"report_cost needs name=, as {task.name} has the rate limits {names}")
    reported = vars(request).setdefault("lockable_reported", set())
    if rate.name in reported:
        return logger.warning("Ignored a second cost from %s[%s] for the %s", task.name, request.id, rate)
    reported.add(rate.name)
    if eager_rate := request.get("lockable_rates", {}).get(rate.name):
        eager_rate.report_cost(units)
    elif grant and counted:
        need = need_of_rate(rate.name, rate.rate, rate.limit)
        correct_cost(runtime.store_for(task.app), need, units - rate.units, grant.started_at)


def _choose_rates(
    options: CallOptions, rates: list[RunLimit], name: str | None, method: str, also_lacks: str = ""
) -> list[RunLimit]:
    """Return the call's rates, or only the one called ``name``, which may be as written in the list or filled in."""
    chosen = [rate for rate in rates if name is None or rate.name == name]
    if not chosen and isinstance(name, str) and "{" in name:
        chosen = [rate for rate in rates if rate.name == options.filled_in(name)]
    if not chosen:
        has = f"its rate limits are {', '.join(repr(rate.name) for rate in rates)}" if rates else "it has none"
        wanted = "a RateLimit" if name is None else f"the RateLimit {values.shown(name)}"
        raise ConfigurationError(f"{method} needs {wanted} in the run_limits of {options.name}, and {has}{also_lacks}")
    return chosen


def run_under_limits(task: Task, body: Callable[[], T]) -> T:
    """Take the task's run limits and run ``body``. After a back-off, do both again."""
    request = task.request
    if request.get("lockable_has_limits"):  # a subclass's `__call__` has called its base's
        return body()
    check_task(task)
    limits = CallOptions.of_running(task).run_limits()
    request.lockable_has_limits = True
    while True:
        with suppress(BackOff), ExitStack() as stack:
            request.lockable_rates, request.lockable_reported = {}, set()  # for `report_cost`
            for limit in limits if runtime.settings_for(task.app).enabled else ():
                stack.enter_context(taken := _object_for(limit))
                if limit.rate:
                    request.lockable_rates[limit.name] = taken
            return body()


def _object_for(limit: RunLimit) -> AbstractContextManager[object]:
    if limit.rate:
        return RateLimit(limit.name, limit.rate, burst=limit.limit, cost=limit.cost)
    if limit.kind == "semaphore":
        return Semaphore(limit.name, limit.limit, lease=limit.lease)
    if limit.kind == "lock":
        return (RLock if limit.reentrant else Lock)(limit.name, lease=limit.lease)
    both = ReadWriteLock(limit.name, lease=limit.lease)
    return both.read if limit.kind == "read" else both.write
