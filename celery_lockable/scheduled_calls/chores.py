"""Does the chores that the scheduler cannot do in Redis: publishing a call's message, and recording its ending."""

from __future__ import annotations

import logging
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic, time

from amqp import FrameSyntaxError
from celery import states
from celery.app.task import Context
from celery.exceptions import NotRegistered, TaskRevokedError, WorkerLostError
from celery.signals import task_revoked
from kombu.utils.uuid import uuid

from celery_lockable import signals, tracing
from celery_lockable.compat.types import App, Producer
from celery_lockable.limits.delivery_counts import count_of
from celery_lockable.model.header import HEADER, NUDGE, CallPart, Header, MalformedHeader, NewerHeader
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.outcome import backend_for, has_result, record_failure, result_time, stored_state
from celery_lockable.scheduled_calls import keeping
from celery_lockable.scheduler import Handed, Scheduler
from celery_lockable.store import Store
from celery_lockable.store.commands import BlockingCall, Service
from celery_lockable.store.failures import describe
from celery_lockable.task_locks.claims import TaskLock, claim_of

logger = logging.getLogger(__name__)

#: The errors with which AMQP refuses a header or a property. No later try would change that.
UNSENDABLE = (FrameSyntaxError, struct.error)


def with_ticket(message: StoredMessage, header: Header, call: Handed) -> StoredMessage:
    """Copy the message, with the call's ticket in its header, for publishing.

    Any message but the call's first says that it is a copy, as only the first may add the call again if Redis loses it.
    """
    part = CallPart(call.id, call.ticket, call.broker, is_copy=bool(call.copies or call.redeliveries))
    return replace(message, headers=message.headers | {HEADER: replace(header, call=part).encode()})


async def publish(app: App, store: Store, chore: Handed, producer: Callable[[], Producer]) -> None:
    """Publish a stored call's message, and report that. Fail an unusable call that only a message can start."""
    try:
        stored = StoredMessage.decode(chore.message)
        message = with_ticket(stored, stored.header(), chore)
        await BlockingCall(Service.BROKER, lambda: message.publish(producer()))
    except (*UNSENDABLE, MalformedHeader, NewerHeader) as error:
        if chore.confirm and not isinstance(error, NewerHeader):  # no worker would ever take it from Redis
            await fail_unusable(app, store, chore, error)
            await Scheduler(store).withdraw(chore.id)
            return
    await Scheduler(store).chore_done(chore)


async def fail_unusable(app: App, store: Store, chore: Handed, error: Exception) -> None:
    logger.error("Failed %s[%s], which cannot be sent or read: %r", chore.task, chore.task_id, error)
    await free_lock(store, chore)
    await BlockingCall(Service.BACKEND, partial(record_failure, app, _request_of(app, chore), error))
    await keeping.settle_unusable(app, store, chore, error)


def nudge(app: App, producer: Producer, broker: str, routing_key: str, exchange: str = "") -> None:
    """Put one message in a queue that has calls and no worker. Its task does nothing, even without this package.

    Without an ``exchange``, the routing key is the queue's name.
    """
    task_id = uuid()
    headers = {"lang": "py", "task": "celery.accumulate", "id": task_id, "ignore_result": True, NUDGE: broker}
    declare = [app.amqp.queues[routing_key]] if not exchange and routing_key in app.amqp.queues else []
    route = {"exchange": exchange, "routing_key": routing_key}
    producer.publish(((), {}, {}), **route, headers=headers, declare=declare, serializer="json", delivery_mode=2)


async def record(app: App, store: Store, chore: Handed, clock_ahead: float = 0) -> None:
    """Record an ending. If this raises, a worker takes the chore up after a lease.

    ``clock_ahead`` is how many seconds this process's clock is ahead of Redis's.
    """
    request = _request_of(app, chore)
    if chore.why == "died":
        return await _settle_death(app, store, chore, request, chore.started_at / 1000 + clock_ahead)
    if chore.why == "batched":
        return await _share_batchs_result(app, store, chore, request)
    await free_lock(store, chore)  # first, so that whoever sees the result may call again
    await count_of(store, vars(request)).end()
    if chore.why == "expired":
        await BlockingCall(Service.BACKEND, partial(_record_expiry, app, request))
    elif not await BlockingCall(Service.BACKEND, partial(_has_its_ending, app, chore, request)):
        await _record_revoked(app, chore, request)
    await Scheduler(store).chore_done(chore)


async def _record_revoked(app: App, chore: Handed, request: Context) -> None:
    lane, is_replaced = chore.lane or chore.burst, chore.why in ("replaced", "stopped")
    reason = f"purged from the lane {lane!r}" if chore.why == "purged" and lane else str(chore.why)
    error = TaskRevokedError(tracing.REPLACED if is_replaced else reason)
    await BlockingCall(Service.BACKEND, partial(record_failure, app, request, error, states.REVOKED))
    if is_replaced:
        logger.info("Revoked %s[%s], as a newer call has replaced it", chore.task, chore.task_id)
        signals.call_replaced.send(sender=chore.task, key=lane, task_id=chore.task_id)


async def _share_batchs_result(app: App, store: Store, chore: Handed, request: Context) -> None:
    """Give a call the result of the batch that has its items. The chore recurs each lease until that batch ends."""
    scheduler, batch_id = Scheduler(store), str(chore.leader)
    is_under_way = bool(await scheduler.known_ids([batch_id]))
    state = await BlockingCall(Service.BACKEND, partial(_copy_result, app, batch_id, request))
    if state is None or state in states.READY_STATES or (state == states.PENDING and not is_under_way):
        await scheduler.chore_done(chore)


def _copy_result(app: App, task_id: str, request: Context) -> str | None:
    """Store another task's result as this call's, if it is ready. Return its state, or None if there is no telling."""
    state = stored_state(app, Context(vars(request), id=task_id))
    if state in states.READY_STATES:
        backend = backend_for(app, request)
        meta = backend.get_task_meta(task_id, cache=False)
        backend.store_result(request.id, meta.get("result"), state, meta.get("traceback"), request=request)
    return state


def _has_its_ending(app: App, chore: Handed, request: Context) -> bool:
    """Whether the call keeps the result that it has: a stopped body's, or the failure that paused its lane."""
    if chore.has_failed:
        return has_result(app, request) is not False
    return chore.why == "stopped" and bool(has_result(app, request))


def _record_expiry(app: App, request: Context) -> None:
    """Record an expired call as Celery does: with the signal ``task_revoked``, and without errbacks."""
    record_failure(app, Context(vars(request), errbacks=None), TaskRevokedError("expired"), states.REVOKED)
    task_revoked.send(app.tasks.get(request.task), request=request, terminated=False, signum=None, expired=True)


async def record_all(app: App, store: Store, chores: list[Handed]) -> None:
    """Record the endings of the calls that a caller's call has replaced. After an error, leave the rest to workers."""
    for index, chore in enumerate(chores):
        try:
            await record(app, store, chore)
        except Exception as error:
            logger.warning("A worker will record %s[%s] as replaced: %s", chore.task, chore.task_id, describe(error))
            with suppress(Exception):
                for left in chores[index:]:
                    await Scheduler(store).chore_done(left, failed=True)
            return


async def _settle_death(app: App, store: Store, chore: Handed, request: Context, started_at: float) -> None:
    """Settle a call whose worker died or gave it up: run it again if that is safe, or else record any loss."""
    header = _header_of(chore)
    may_repeat = await _may_run_again(app, store, chore, header, request)
    try:
        stored_at = await BlockingCall(Service.BACKEND, partial(result_time, app, request))
    except Exception:
        if not may_repeat:
            raise
        stored_at = None
    has_ended = stored_at is not None and (not may_repeat or stored_at >= started_at - 0.1)
    # Celery tells a chord only after it has stored the result, so the chord may still be waiting.
    if may_repeat and (request.chord or not has_ended):
        return await Scheduler(store).chore_done(chore, again=True)
    if header and header.lock and header.lock.mode != "period":
        await free_lock(store, chore)
    error: BaseException | None = None
    if not has_ended:
        lost = WorkerLostError("its worker died while it ran, and it is not acks_late")
        error = lost if chore.task in app.tasks else NotRegistered(chore.task)
        await BlockingCall(Service.BACKEND, partial(record_failure, app, request, error))
        logger.warning("The worker of %s[%s] died, so the call has failed", chore.task, chore.task_id)
    await keeping.settle_death(app, store, chore, request, error)
    await count_of(store, vars(request)).end()
    await Scheduler(store).chore_done(chore)


async def _may_run_again(app: App, store: Store, call: Handed, header: Header | None, request: Context) -> bool:
    """Whether a call that has lost its worker may start again: it is ``acks_late``, or would only store a result."""
    task = app.tasks.get(call.task)
    has_later_steps = request.chain or request.callbacks or request.errbacks or request.chord
    if (task.acks_late if task else call.acks_late) or (header and header.joined and not has_later_steps):
        return True
    holder = await TaskLock(store, header.lock.key).success() if header and header.lock and header.lock.keeps else None
    return holder is not None and holder.task_id == call.task_id


async def free_lock(store: Store, chore: Handed) -> None:
    if (header := _header_of(chore)) and header.lock:
        await TaskLock(store, header.lock.key).free(claim_of(header, header.lock))


def _header_of(chore: Handed) -> Header | None:
    with suppress(MalformedHeader, NewerHeader):
        return StoredMessage.decode(chore.message).header()
    return None


def _request_of(app: App, chore: Handed) -> Context:
    """Return the chore's call as the result backend needs it. With an unreadable message, the call has no workflow."""
    with suppress(MalformedHeader):
        return StoredMessage.decode(chore.message).request(app)
    return Context(id=chore.task_id, task=chore.task, delivery_info={})


def clock_ahead_of(redis_ms: int, asked_at: float) -> float:
    """Return the seconds by which our clock is ahead of Redis's, which it read after the monotonic time ``asked_at``.

    The reading may be from any moment since then, so assume the least difference that fits. Otherwise a slow reply
    would pass for a wrong clock, and a call's result for that of an earlier call with the same id.
    """
    at_most = time() - redis_ms / 1000
    at_least = at_most - (monotonic() - asked_at)
    return min(max(0, at_least), at_most)
