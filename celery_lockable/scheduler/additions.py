"""Adds a call to the scheduler, after turning its header and message into the ``Addition`` that describes it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from celery_lockable import signals, tracing, values
from celery_lockable.compat.types import App, Message
from celery_lockable.errors import LaneFull
from celery_lockable.locks.rates import need_of_rate
from celery_lockable.model import routes
from celery_lockable.model.header import Header
from celery_lockable.model.message import fields_of, seconds_until
from celery_lockable.model.run_limits import RunLimit
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.model.task_class import FailureRule, class_option, failure_rule
from celery_lockable.scheduler import Addition, Answer, Group, Handed, Route, Scheduler
from celery_lockable.scheduler.debounce import describe_burst
from celery_lockable.settings import Settings
from celery_lockable.store import Store
from celery_lockable.store.lease import millis
from celery_lockable.store.refusals import MessageTooLarge

#: A call keeps its rank through so many back-offs in a row. After that, other calls go first.
FREE_BACK_OFFS = 3


def in_schedulers_order(limits: Iterable[RunLimit]) -> list[RunLimit]:
    """Sort the limits with rates first, so that a call which waits for a rate is in no permit's line."""
    return sorted(limits, key=lambda limit: (not limit.rate, limit.id))


def describe_call(
    app: App,
    settings: Settings,
    header: Header,
    message: StoredMessage,
    expires: object,
    queue: str | None = None,
    earlier: Handed | None = None,
) -> Addition:
    """Build the scheduler's description of a call. This also removes any broker delay from ``message``'s route.

    ``queue`` is the queue on which a worker received the message. If the scheduler has had the call ``earlier``, the
    call gets its old place, and what its sender knew of its task.
    """
    assert header.call
    message.exchange, message.routing_key = routes.without_delay(app, message.exchange, message.routing_key)
    queue = queue or routes.certain_queue(app, message.exchange, message.routing_key)
    route: Route = "published" if queue is None else "serial" if settings.is_serial(queue) else "taken"
    broker = routes.broker_of(app)
    band = routes.band_of(app, queue, message.properties.get("priority"), broker)
    queue = queue or f"(exchange {message.exchange}, routing key {message.routing_key})"
    group = _group(broker.name, queue, route, header.limits, band)
    lane, rule, task = header.lane, header.replaces, app.tasks.get(header.task)
    keep_for, pauses = failure_rule(task, settings, senders_rule(earlier))
    call: dict[str, object] = {
        "task": header.task,
        "task_id": header.id,
        "attempt": header.retries + 1 if header.retries else None,
        "band": band or None,
        "lane": lane and lane.key,
        "lane_limit": lane and lane.limit,
        "acks_late": (task.acks_late if task else earlier and earlier.acks_late) or None,
        "replaces": rule and {"mode": rule.mode, "workflow": rule.group, "parent": rule.parent},
        "sent": header.order and str(header.order),
        "keeps_rank": 0 < header.back_offs <= FREE_BACK_OFFS or None,
        "head_start": round(header.head_start * 1e6) or None,
        "costs": {limit.id: limit.units for limit in header.limits if limit.units != 1} or None,
        "keep_ms": millis(keep_for) if keep_for else None,
        "pauses": (lane and pauses) or None,
        "place": earlier and earlier.place,
        "returns": earlier and True,
    }
    new = Addition(header.call.id, group, call, is_new=not (header.retries or header.back_offs))
    if (seconds := seconds_until(app, expires)) is not None:
        new.expires_in = millis(seconds)
    if header.debounce:
        new.burst = describe_burst(header.debounce)
    if header.joined:
        new.why, new.awaits = "join", header.joined.awaits
    return new


def describe_received(
    app: App, settings: Settings, header: Header, message: Message, queue: str | None, earlier: Handed | None = None
) -> tuple[Addition, StoredMessage]:
    """Describe a message that a worker has received. Its call is already accepted, so Redis may not refuse it."""
    stored = StoredMessage.from_delivery(message, header)
    new = describe_call(app, settings, header, stored, fields_of(message).get("expires"), queue, earlier)
    new.accepted = True
    return new, stored


def senders_rule(call: Handed | None) -> FailureRule:
    """Return what the call's sender knew of its task's rule."""
    return FailureRule((call.keep_ms or 0) / 1000, call.pauses) if call else FailureRule()


@lru_cache(maxsize=1024)
def _group(broker: str, queue: str, route: Route, limits: Sequence[RunLimit], band: int) -> Group:
    """Return the scheduler's group for the calls with this queue and these limits.

    A rate's value is no part of a group's name, so that a new value applies to the backlog. Priority must not reorder a
    limit's line, so only calls without limits are split by priority.
    """
    needs = [_need(limit) for limit in in_schedulers_order(limits)]
    same_for_all = [(need["name"], need.get("permits"), need.get("lease")) for need in needs] or band
    name = hashlib.md5(repr((broker, queue, same_for_all)).encode(), usedforsecurity=False).hexdigest()[:16]
    return Group(
        name, broker, f"{broker}/{queue}", broker if route == "published" else f"{broker}/{queue}", route, needs
    )


def _need(limit: RunLimit) -> dict[str, object]:
    """Describe one run limit as the scheduler's scripts read it."""
    if limit.rate:
        return need_of_rate(limit.name, limit.rate, limit.limit)
    need: dict[str, object] = {"name": limit.id, "permits": limit.kind if limit.is_side else str(limit.limit)}
    return need | {"lease": millis(limit.lease)} if limit.lease else need


def most_waiting(app: App, settings: Settings, header: Header) -> int:
    """How many calls may already wait where a new call would, before it is refused."""
    own = class_option(app.tasks.get(header.task), "concurrency_max_waiting") if header.lane else None
    most = settings.lane_max_length
    return most if own is None else min(most, values.count(own, "concurrency_max_waiting", least=0))


def check_size(settings: Settings, header: Header, message: StoredMessage) -> None:
    """Refuse a very large message, as Redis serves nobody else while a script copies it.

    Only the body counts. Headers grow a little on the way, and a call that fitted must fit as a retry too.
    """
    if len(message.body) > (most := settings.lane_max_message_bytes):
        where = f"for the lane {header.lane.key!r}" if header.lane else "to wait in Redis"
        raise MessageTooLarge(
            f"this call of {header.task} is {len(message.body):,} bytes, too large {where}: "
            f"lockable_lane_max_message_bytes is {most:,}. Pass a reference to the data, or raise that setting."
        )


async def add(store: Store, header: Header, new: Addition, message: StoredMessage) -> Answer:
    """Add the call, and send the signal for what became of it. Raise LaneFull or MessageTooLarge."""
    check_size(store.settings, header, message)
    headers, is_shared = message.headers, header.debounce or new.batch
    if is_shared:
        message = replace(message, headers=tracing.with_new_check_in(headers))
    can_only_join = new.batch and new.expects  # Redis then keeps nothing of the message but its body
    answer = await Scheduler(store).add(new, b"\n" + message.body if can_only_join else message.encode())
    if answer.status == "full":
        where = f"the lane {header.lane.key!r}" if header.lane else f"the line for the run limits of {header.task}"
        cap = (
            "concurrency_max_waiting"
            if new.most_parked < store.settings.lane_max_length
            else "lockable_lane_max_length"
        )
        raise LaneFull(f"{where} has {new.most_parked:,} waiting calls, the most that {cap} allows")
    if is_shared and answer.status != "wrong":
        tracing.close_check_in(headers)
    if answer.status == "later" and header.debounce:
        signals.call_debounced.send(sender=header.task, key=header.debounce.key, task_id=header.id)
    elif answer.status == "later" and new.batch:
        signals.call_batched.send(sender=header.task, key=new.batch["key"], task_id=answer.burst_id)
    elif answer.state == "parked" and header.lane:
        signals.call_parked.send(sender=header.task, key=header.lane.key, task_id=header.id)
    elif answer.state == "blocked" and header.limits:
        signals.call_parked.send(sender=header.task, key=header.limits[0].name, task_id=header.id)
    return answer
