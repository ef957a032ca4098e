"""A lane, in a worker. A message with a ticket takes over its slot, and one without joins the lane."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic, time
from weakref import ref

from celery_lockable import signals
from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.types import Message
from celery_lockable.errors import LaneFull
from celery_lockable.limits.failure import cancelled, failure, seconds_to_remember_cancel
from celery_lockable.limits.lane_sending import Sender, join, send_slots
from celery_lockable.limits.leased import LeasedLimit
from celery_lockable.limits.protocol import Received, Start
from celery_lockable.limits.running import Grant
from celery_lockable.limits.sleepers import InBackground
from celery_lockable.model.header import Header, LanePart
from celery_lockable.model.message import request_in
from celery_lockable.model.parked import Parked
from celery_lockable.model.routes import show_as_redelivered
from celery_lockable.model.run_limits import limit_runs
from celery_lockable.model.task_class import class_option
from celery_lockable.model.timing import delay_of
from celery_lockable.model.verdicts import GRANTED, Drop, Ending, Room, Verdict, Wait, Why
from celery_lockable.outcome import has_result
from celery_lockable.store import second_calls
from celery_lockable.store.call_notes import Delayed, DelayedNote
from celery_lockable.store.commands import Errand, Service
from celery_lockable.store.lanes import Joined, Joining, Lane, Missing, Slot, SlotState, lane_and_token
from celery_lockable.store.lease import new_token, process_name
from celery_lockable.store.refusals import MessageTooLarge

logger = logging.getLogger(__name__)

#: It is given the message that has just ended and the next slot, and returns whether this worker takes that call.
HandOff = Callable[[Message, Slot], bool]


class HandedOff(LocalMessage):
    """A lane's next call, which this worker took without the broker."""

    #: How many calls in a row have skipped the broker, counting this one.
    streak = 0
    #: Its header, already read, and with its ticket.
    header: Header


#: A call that has not started this long after it reached a worker lets the next call of its limits lane through.
_STUCK_SECONDS = 1

_STALE = Drop(Why.STALE, "its lane has sent it again, or has finished with it")


def for_message(
    received: Received, *, hand_off: HandOff, on_ticket: Callable[[Message, str], None], in_background: InBackground
) -> list[LaneLimit]:
    part = received.header.lane
    if part and part.ticket and not isinstance(received.message, HandedOff):
        on_ticket(received.message, part.ticket)
    if part and part.is_for_limits:
        return [LimitsLane(received, part, hand_off, in_background)]
    return [LaneLimit(received, part, hand_off)] if part else []


class LaneLimit(LeasedLimit):
    start_order = 20

    def __init__(self, received: Received, part: LanePart, hand_off: HandOff) -> None:
        self._received, self._part, self._hand_off = received, part, hand_off
        self._lane, self._token = Lane(received.store, part.key), new_token()
        super().__init__(received.store, self._lane.lease(self._token))
        self._lease.is_cancellable = True
        #: The message's ticket. It becomes None if Redis has forgotten the slot.
        self._ticket = part.ticket
        # An old copy must be dropped before it takes a lock, and a duplicate before it joins the lane.
        self.arrival_order = 0 if part.ticket else 20
        self.line = None if part.ticket else part.key
        self._dedup_key = received.attempt or part.call
        # Until a call with an ETA has joined its lane, a cancel finds it through its lock, or else through this note.
        needs_note = received.fields.get("eta") and not (part.ticket or received.header.lock)
        self._note = DelayedNote(received.store, received.header.id, self._dedup_key) if needs_note else None
        self._waited = self._forgotten = self._acks_late = self._rejoined = False
        self._sleeps_in: str | None = None
        self._arrived_at = monotonic()
        # No other worker has a handed-off ticket, so redeeming it is left to `reserve`, which saves a round trip.
        self._is_unredeemed = isinstance(received.message, HandedOff)

    async def on_receive(self) -> Verdict:
        if self._is_unredeemed:
            self._part.ticket = self._token
            return GRANTED
        if self._ticket:
            self._restart_lease()
            answer = await self._lane.receive(self._ticket, self._token)
            if isinstance(answer, Missing):
                return await self._without_slot(answer)
            self._part.ticket = self._token  # a retry finds its slot through the header
            self._start_renewal()
            if answer:
                show_as_redelivered(self._received.app, self._received.message, answer)
            return GRANTED
        return await self._join_when_due()

    async def reserve(self, start: Start) -> Verdict:
        if not self._ticket:  # an outage interrupted this method as it joined the lane
            return await self._join_when_due()
        asked_at = monotonic()
        may_run_again = start.acks_late or self._only_stores_a_result()
        answer = await self._lane.begin(self._ticket, self._token, rerun=may_run_again)
        was_unredeemed, self._is_unredeemed = self._is_unredeemed, False
        if isinstance(answer, Missing):
            self._stop_renewal()
            is_cancelled = answer is Missing.STALE and (self._lease.valid or self._lease.was_cancelled)
            if not (was_unredeemed or is_cancelled):
                self._store.renewer.report_lost(self._lease)
            self._waited = True
            return await self._without_slot(answer)
        self._note_renewal(asked_at)  # if a failover took the slot from this worker, `begin` has taken it back
        self._fence, self._acks_late = answer, start.acks_late
        return GRANTED

    def _only_stores_a_result(self) -> bool:
        """A joined call runs no body. Unless steps follow it, it is safe to repeat if its worker dies."""
        request = self._received.header.joined and request_in(self._received.message)
        return bool(request and not (request.chain or request.callbacks or request.errbacks or request.chord))

    def commit(self, grant: Grant) -> None:
        super().commit(grant)
        self._lease.is_cancellable = False
        grant.lane = (self._lane.name, self._token)
        header = self._received.header
        by_class = class_option(self._received.app.tasks.get(header.task), "concurrency_replace")
        grant.is_replaceable = bool(header.replaces or by_class)
        if self._acks_late:
            grant.send_after_body(self._lane.finish(self._token))

    async def undo(self) -> None:
        if await self._lane.undo(self._token) and not self._rejoined:
            self._rejoined = True
            await self._rejoin()

    async def _rejoin(self) -> None:
        """The lane took this worker for dead, but the body never started. So the call joins the lane again."""
        received, part = self._received, replace(self._part, call=new_token(), ticket=None)
        header = replace(received.header, lane=part)
        logger.warning(
            "%s[%s] was recorded as failed while this worker could not reach Redis. It had not started, so it joins "
            "the lane %r again.",
            header.task,
            header.id,
            part.key,
        )
        sender = Sender(received.app, self._store, received.producer)
        message = Parked.from_delivery(received.message, header)
        how = Joining(part.call, even_if_full=True, may_be_late=True, at_front=True)
        _, slots = await join(sender, header, part, message, how, already_accepted=True)
        await self._lane.shorten_dedup_key(part.call)
        await send_slots(received.app, self._lane, slots, received.producer)

    async def park(self, wait: Wait, room: Room) -> Drop | Wait:
        """The call sleeps in its slot, so it keeps its place. The stored message must say that its lock is taken."""
        if not self._ticket:
            return wait
        self.suspend_renewal()
        message = Parked.from_delivery(self._received.message, self._received.header).encode()
        if not (slot := await self._lane.sleep(self._ticket, self._token, room.seconds, message)):
            return wait  # `reserve` will find out why the slot is gone
        self._sleeps_in = slot
        room.on_sleep(slot)
        return Drop(Why.PARKED, f"it sleeps in the lane {self._lane.name!r}")

    async def release(self, ending: Ending) -> None:
        self._stop_renewal()
        message = self._received.message
        if not self._ticket:
            # The dedup key is this worker's, or that of a sender who got no reply from the lane. A forgotten call
            # keeps its key, as its lane may have sent several copies. So does one that was published again.
            if message.acknowledged and not self._forgotten and ending is not Ending.AGAIN:
                await self._lane.shorten_dedup_key(self._dedup_key, has_copies=self._may_have_copies())
            if self._received.header.replaces and self._received.fields.get("eta") and ending is not Ending.AGAIN:
                await second_calls.stop_expecting(self._lane, self._received.header.id)
            if self._note and ending is Ending.DONE:
                await self._note.take(seconds_to_remember_cancel(self._received))
        elif ending is not Ending.DIED and not self._sleeps_in:  # after DIED the slot lapses, as after any death
            token = self._ticket if self._is_unredeemed else self._token
            slots = await self._lane.end_received(
                self._ticket, token, self._received.header.id, again=ending is not Ending.DONE
            )
            if isinstance(slots, Missing):
                self._report_forgotten()
            elif ending is Ending.AGAIN and not slots:
                await self.undo()  # The slot is gone. If the lane has recorded the call as failed, it joins again.
            elif not (ending is Ending.DONE and self._may_hand_off(slots) and self._hand_off(message, slots[0])):
                await send_slots(self._received.app, self._lane, slots, self._received.producer)

    def _may_have_copies(self) -> bool:
        """Redis and SQS deliver a message again while it awaits its ETA. A busy worker may get to its copy late."""
        timeout = getattr(self._received.message.channel, "visibility_timeout", inf)
        was_sent_again = self._received.redelivered or monotonic() > self._arrived_at + timeout
        return bool(self._received.fields.get("eta")) and was_sent_again

    def _may_hand_off(self, slots: list[Slot]) -> bool:
        return len(slots) == 1 and slots[0].state is SlotState.SENDING and not self._received.header.then

    async def _without_slot(self, why: Missing) -> Verdict:
        """If Redis has forgotten the lane, the call joins it afresh, unless the result backend says that it has run."""
        if why is Missing.STALE:
            return _STALE
        self._report_forgotten()
        with suppress(Exception):
            if await Errand(
                Service.BACKEND, partial(has_result, self._received.app, request_in(self._received.message))
            ):
                return _STALE
        self._ticket = self._part.ticket = None
        self._forgotten, self._received.header.replaces = True, None
        return await self._join_when_due()

    async def _join_when_due(self) -> Verdict:
        """The lane takes the message before the broker lets go of it. The dedup key keeps a copy from joining too."""
        received, header = self._received, self._received.header
        if not self._waited and (delay := delay_of(received.app, received.fields)):
            self._waited = True
            call = Delayed(self._dedup_key, header.task, self._lane.name, time() + delay, time(), process_name())
            if self._note and await self._note.put(call, delay + self._store.settings.queued_period):
                return cancelled(received.app, received.message)
            if header.replaces:
                await second_calls.expect(self._lane, header.id, delay)
            return Wait(delay, "its ETA, and will then join its lane")
        if self._note and await self._note.take():
            return cancelled(received.app, received.message)
        header.sent_at = header.sent_at or time()
        message = Parked.from_delivery(received.message, header)
        how = Joining(self._dedup_key, received.first_delivery, even_if_full=True, may_be_late=True)
        sender = Sender(received.app, self._store, received.producer)
        accepted = received.attempt is None or header.retries > 0
        try:
            status, slots = await join(sender, header, self._part, message, how, already_accepted=accepted)
        except (LaneFull, MessageTooLarge) as error:
            return failure(received.app, received.message, error)
        await send_slots(received.app, self._lane, slots, received.producer)
        if status is Joined.ALREADY_FINISHED:
            return _STALE
        return Drop(Why.PARKED, f"it has joined the lane {self._lane.name!r}")

    def _report_forgotten(self) -> None:
        logger.error(
            "Redis has lost its record of the lane %r, in a restart, a failover or a flush. Calls that were parked "
            "there may be lost, and must then be made again. Calls that a broker or a worker has will still run.",
            self._lane.name,
        )
        signals.lane_lost.send(sender=self._received.header.task, key=self._lane.name)


class LimitsLane(LaneLimit):
    """The lane of calls that have run limits and no concurrency key. It only keeps their backlog out of the broker.

    The limits themselves decide who starts. So a call steps aside, and lets the next one through, whenever it does
    not stand for a permit or a start that is about to be used.
    """

    def __init__(self, received: Received, part: LanePart, hand_off: HandOff, in_background: InBackground) -> None:
        super().__init__(received, part, hand_off)
        self._in_background, self._limits_runs = in_background, limit_runs(received.header.limits)
        self._is_waiting = True

    async def on_receive(self) -> Verdict:
        if (verdict := await super().on_receive()) is GRANTED:
            self._in_background(_STUCK_SECONDS, partial(_step_aside_if_waiting, ref(self)))
        return verdict

    def commit(self, grant: Grant) -> None:
        super().commit(grant)
        self._is_waiting = False
        if not self._limits_runs:
            self._in_background(0, partial(self._step_aside, self._token))

    async def park(self, wait: Wait, room: Room) -> Drop | Wait:
        verdict = await super().park(wait, room)
        if self._sleeps_in and not room.holds_up_others:
            await self._step_aside(lane_and_token(self._sleeps_in)[1])
        return verdict

    async def release(self, ending: Ending) -> None:
        self._is_waiting = False
        await super().release(ending)

    async def _step_aside(self, token: str) -> None:
        await send_slots(self._received.app, self._lane, await self._lane.step_aside(token), self._received.producer)


async def _step_aside_if_waiting(reference: ref[LimitsLane]) -> None:
    """Its worker's pool is busy, and another worker's may not be. A timer must not keep the message in memory."""
    if (lane := reference()) and lane._is_waiting:
        await lane._step_aside(lane._token)
