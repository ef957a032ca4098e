"""``raise self.back_off(seconds)``: stop the task's rates or its lane for a while, and run this attempt again."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from time import sleep

from celery.exceptions import Reject, Retry

from celery_lockable import runtime
from celery_lockable.calls.costs import choose_rates
from celery_lockable.calls.options import CallOptions, check_task
from celery_lockable.compat.types import Task
from celery_lockable.errors import RedisUnavailable, TooManyDeliveries
from celery_lockable.limits.delivery_counts import count_of, max_deliveries_of
from celery_lockable.limits.running import holds
from celery_lockable.locks.retry_after import seconds_to_back_off
from celery_lockable.model.header import HEADER, Header, LanePart
from celery_lockable.model.run_limits import RunLimit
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
    request = task.request
    options = CallOptions(task.name, task, request.args or (), request.kwargs or {}, {})
    rates = [limit for limit in options.run_limits() if limit.rate]
    header = Header.decode(request.get(HEADER), task.name, request.id)
    lane = None if rates or name is not None else header.lane if header else options.lane()
    if not lane:
        rates = choose_rates(options, rates, name, "back_off", ", and no concurrency_key" * (name is None))
    seconds = seconds_to_back_off(given, f"the task {task.name}")
    # Only a call that the scheduler has started is in its lane.
    is_noted = bool(rates or holds("lane")) and _stop_starts(task, rates, lane, seconds)
    words = f"Backing off for {seconds:g}s"
    if not (request.called_directly or request.is_eager):
        if (
            is_noted and rates and task.acks_late and holds("serial queue")
        ):  # a new message would lose its place in that queue
            with suppress(RedisUnavailable):
                store = runtime.store_for(task.app)
                store.run(count_of(store, vars(request)).end())
                return _BackOffInPlace(words, when=seconds)
        _check_count(task, header)
        # The rate or the lane holds the call back, so it needs no countdown, which would keep it in a worker.
        again = task.signature_from_request(request, retries=request.retries)
        again.apply_async(countdown=None if is_noted else seconds)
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
