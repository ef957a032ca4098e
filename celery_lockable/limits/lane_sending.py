"""A lane, for those who send: putting a call in it, and publishing the calls that it lets through."""

from __future__ import annotations

import logging
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic, sleep, time
from typing import NamedTuple

from amqp import FrameSyntaxError

from celery_lockable import signals
from celery_lockable.compat.types import App, Producer
from celery_lockable.errors import LaneFull, LockableError, RedisUnavailable
from celery_lockable.limits.protocol import Sending
from celery_lockable.limits.redis_queues import redis_queues
from celery_lockable.limits.revoking import free_limits, revoke
from celery_lockable.limits.stand_in import PublishOptions, StandIn
from celery_lockable.model.header import HEADER, Header, LanePart, MalformedHeader
from celery_lockable.model.parked import PUBLISH_OPTIONS, Parked
from celery_lockable.model.second_calls import DEBOUNCE_LANE
from celery_lockable.model.timing import delay_of
from celery_lockable.model.verdicts import GRANTED, Granted
from celery_lockable.outcome import has_result, record_failure
from celery_lockable.settings import Settings
from celery_lockable.store import Store, second_calls
from celery_lockable.store.commands import Errand, Service
from celery_lockable.store.failures import describe
from celery_lockable.store.lanes import Joined, Joining, Lane, Missing, Slot, SlotState, lane_and_token
from celery_lockable.store.lease import new_token
from celery_lockable.store.refusals import MessageTooLarge
from celery_lockable.store.second_calls import Newcomer
from celery_lockable.values import MAX_COUNT

logger = logging.getLogger(__name__)

#: No later try would change these. The first two are how AMQP refuses a header or a property.
_UNSENDABLE = (FrameSyntaxError, struct.error, MalformedHeader, MessageTooLarge)


def for_call(call: Sending) -> OutgoingLane | None:
    return OutgoingLane(call, call.header.lane) if call.header.lane else None


def check_size(settings: Settings, task: str, part: LanePart, message: Parked) -> None:
    """Refuse a very large message, as Redis serves nobody else while a script copies it.

    Only the body counts. Headers grow a little on the way, and a call that fitted must fit as a retry too.
    """
    if len(message.body) > (most := settings.lane_max_message_bytes):
        raise MessageTooLarge(
            f"this call of {task} is {len(message.body):,} bytes, too large for the lane {part.key!r}: "
            f"lockable_lane_max_message_bytes is {most:,}. Pass a reference to the data, or raise that setting."
        )


def declare_queue(producer: Producer, options: PublishOptions) -> None:
    """Whoever sends a stored call later may not know its queue."""
    for entity in options.get("declare") or ():
        producer.maybe_declare(entity, retry=options.get("retry", False), **options.get("retry_policy") or {})


class Sender(NamedTuple):
    """What it takes to act on the slots that a lane hands out."""

    app: App
    store: Store
    producer: Callable[[], Producer]


async def join(
    sender: Sender, header: Header, part: LanePart, message: Parked, how: Joining, *, already_accepted: bool
) -> tuple[Joined, list[Slot]]:
    """Put a call in its lane, and return the slots to send. An accepted call ignores the lane's length limit."""
    settings, lane, data = sender.store.settings, Lane(sender.store, part.key), message.encode()
    check_size(settings, header.task, part, message)
    most = MAX_COUNT if already_accepted else settings.lane_max_length
    command = lane.join(part.call, header.id, data, part.limit, most, how)
    if rule := header.replaces:
        new, stops = Newcomer(part.call, header.id, header.task, data, header.sent_at or time()), rule.mode == "running"
        command = second_calls.replace(
            lane, new, part.limit, how, stops_running=stops, group=rule.group, parent=rule.parent
        )
    status, slots = await command
    while status is Joined.MORE:
        await send_slots(sender.app, lane, slots, sender.producer)
        status, slots = await command
    if status is Joined.FULL:
        raise LaneFull(
            f"the lane {part.key!r} has {most:,} waiting calls, the most that lockable_lane_max_length allows"
        )
    if status is Joined.NOW and all(slot.call != part.call for slot in slots):
        logger.debug("Parked %s[%s] in the lane %r", header.task, header.id, part.key)
        signals.call_parked.send(sender=header.task, key=part.key, task_id=header.id)
    return status, slots


async def send_slots(app: App, lane: Lane, slots: list[Slot], producer: Callable[[], Producer]) -> None:
    """Publish the calls that have been given a slot, and record those that have been replaced.

    If that fails for one, its slot lapses, and a worker tries again.
    """
    unsent, backend_works = deque(sorted(slots, key=_is_replaced)), True  # a slow backend must not delay a call
    try:
        while unsent:
            slot, message = unsent.popleft(), None
            try:
                message = Parked.decode(slot.message)
                if _is_replaced(slot):
                    if backend_works := backend_works and await _record_replaced(app, lane, slot, message):
                        unsent += await lane.end(slot.token, message.task_and_id()[1])
                elif lane.name.startswith(DEBOUNCE_LANE) and (then := message.header().then):
                    await _move_on(Sender(app, lane.store, producer), lane, slot, message, then)
                else:
                    await _publish(app, lane, message, slot.token, producer)
            except _UNSENDABLE as error:
                logger.error("Failed a call of the lane %r that cannot be sent: %r", lane.name, error)
                if message:
                    await Errand(Service.BACKEND, partial(record_failure, app, message.request(app), error))
                unsent += await lane.end(slot.token, message.task_and_id()[1] if message else "")
    except Exception as error:
        logger.warning(
            "Could not send the next call of the lane %r; a worker will try again: %s", lane.name, describe(error)
        )


def _is_replaced(slot: Slot) -> bool:
    return slot.state is not SlotState.SENDING


async def _record_replaced(app: App, lane: Lane, slot: Slot, message: Parked) -> bool:
    task, task_id = message.task_and_id()
    try:
        has_ended = Errand(Service.BACKEND, lambda: has_result(app, message.request(app)))
        if slot.state is SlotState.STOPPED and await has_ended:
            await free_limits(lane.store, message)
        else:
            await revoke(app, lane.store, message, "replaced by a newer call")
            logger.info("Revoked %s[%s], as a newer call has replaced it in the lane %r", task, task_id, lane.name)
            signals.call_replaced.send(sender=task, key=lane.name.removeprefix(DEBOUNCE_LANE), task_id=task_id)
    except Exception as error:
        logger.warning(
            "Could not record %s[%s] as replaced; a worker will try again: %s", task, task_id, describe(error)
        )
        return False
    return True


async def _move_on(sender: Sender, lane: Lane, slot: Slot, message: Parked, header: Header) -> None:
    """A burst is over, and its call joins the lane of its concurrency key or its run limits.

    Its slot counts as running meanwhile, so a cancel cannot win against it, and a worker sends it again if we die.
    That worker cannot tell a dead worker from a slow one, which may still add the call to the next lane. So after a
    takeover we keep the dedup key for longer, and the lane refuses the second copy.
    """
    token, part, lapses_at = new_token(), header.lane, monotonic() + sender.store.settings.lease
    if part is None:
        raise MalformedHeader(f"{header.task}[{header.id}] has no lane to move on to")
    takeovers = await lane.receive(slot.token, token)
    if isinstance(takeovers, Missing) or isinstance(await lane.begin(slot.token, token, rerun=True), Missing):
        return
    message.headers[HEADER], how = header.encode(), Joining(part.call, even_if_full=True, may_be_late=True)
    _, slots = await join(sender, header, part, message, how, already_accepted=True)
    await send_slots(sender.app, next_lane := Lane(sender.store, part.key), slots, sender.producer)
    await lane.end(token, header.id)
    await next_lane.shorten_dedup_key(part.call, has_copies=takeovers > 0 or monotonic() > lapses_at)


async def wake(app: App, store: Store, slot_name: str, producer: Callable[[], Producer]) -> bool:
    """Send a sleeping call. Return False if it has woken already."""
    name, ticket = lane_and_token(slot_name)
    lane = Lane(store, name)
    slots = await lane.wake(ticket)
    await send_slots(app, lane, slots, producer)
    return bool(slots)


async def _publish(app: App, lane: Lane, message: Parked, ticket: str, producer: Callable[[], Producer]) -> None:
    queues, delay = redis_queues(app, lane.store), delay_of(app, message.headers)
    push = queues and queues.push_for(message, message.headers_with(ticket))
    if queues and push and queues.holds_locks:
        return await lane.push(ticket, delay, *push)
    if queues and push:
        await Errand(Service.BROKER, partial(queues.server.execute, ("LPUSH", *push)))
    else:
        await Errand(Service.BROKER, lambda: message.publish(producer(), ticket))
    await lane.sent(ticket, delay)


class OutgoingLane:
    """It stands in for kombu's producer while Celery sends one call, and takes the finished message to the lane."""

    def __init__(self, call: Sending, part: LanePart) -> None:
        self._call, self._part, self._store = call, part, call.store
        self._lane = Lane(call.store, part.key)
        #: Whether the lane has stored the call, which then runs whatever becomes of any message.
        self.has_the_call = False
        # A retry keeps the running attempt's slot. To change its lane or the limit, it joins as a new call does.
        old = call.earlier.lane if call.earlier else None
        if part.is_for_limits and not call.header.turn:  # only a back-off keeps that lane's slot
            old = None
        self._slot_token = old.ticket if old and (old.key, old.limit) == (part.key, part.limit) else None

    def stand_in(self, real: Producer) -> Producer:
        return StandIn(real, self._take)

    async def on_send(self) -> Granted:
        return GRANTED

    async def on_sent(self) -> None:
        pass

    async def undo(self) -> bool:
        return False

    def _take(self, producer: Producer, message: Parked, options: PublishOptions) -> bool:
        """Return whether the lane has the message. If not, it is published without a ticket, and joins at a worker."""
        check_size(self._store.settings, self._call.header.task, self._part, message)
        try:
            self.has_the_call = self._offer(producer, message, options)
        except RedisUnavailable:
            if not self._call.tolerates_outage():
                raise
        return self.has_the_call

    def _offer(self, producer: Producer, message: Parked, options: PublishOptions) -> bool:
        if not self._slot_token and (delay := delay_of(self._call.app, self._call.options)):
            if self._call.header.replaces:
                self._store.run(second_calls.expect(self._lane, self._call.header.id, delay))
            return False
        declare_queue(producer, options)
        if self._slot_token:
            return self._keep_slot(self._slot_token, message)
        return self._join(producer, message, {name: options[name] for name in PUBLISH_OPTIONS if name in options})

    def _join(self, producer: Producer, message: Parked, options: PublishOptions) -> bool:
        call, store, lane = self._call, self._store, self._lane
        # If Redis's reply is lost, the call is published as well. The dedup key then keeps that copy from joining.
        dedup_key, accepted = self._part.call if call.tolerates_outage() else None, call.is_already_accepted()
        how = Joining(dedup_key, even_if_full=accepted)
        sender = Sender(call.app, store, lambda: producer)
        _, slots = store.run(join(sender, call.header, self._part, message, how, already_accepted=accepted))
        if dedup_key:
            store.run(lane.remove_dedup_key(dedup_key))
        # A call that has replaced others must not be taken back if the broker fails, so it is sent as any other is.
        is_mine = slots and slots[-1].call == self._part.call and not call.header.replaces
        mine = slots.pop() if is_mine else None
        store.run(send_slots(call.app, lane, slots, lambda: producer))
        if mine:
            try:
                message.publish(producer, mine.token, **options)
            except Exception:
                with suppress(LockableError):
                    next_slots = store.run(lane.end(mine.token, call.header.id))
                    store.run(send_slots(call.app, lane, next_slots, lambda: producer))
                raise
            store.run(lane.sent(mine.token, 0))
        return True

    def _keep_slot(self, token: str, message: Parked) -> bool:
        """Wait out an outage for as long as the slot could last, as the retry would otherwise lose its place."""
        deadline = monotonic() + self._store.settings.lease
        while True:
            try:
                kept = self._store.run(self._lane.retry(token, message.encode(), self._part.call))
            except RedisUnavailable:
                if monotonic() > deadline:
                    raise
                sleep(0.1)
            else:
                self._store.run(self._lane.remove_dedup_key(self._part.call))
                return kept
