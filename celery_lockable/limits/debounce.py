"""Debounce. A burst's newest call sleeps in its key's lane, and a worker sends it when its time is up."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from time import monotonic, time
from typing import Literal, NamedTuple

from celery_lockable import signals
from celery_lockable.compat.types import Producer
from celery_lockable.limits.failure import failure
from celery_lockable.limits.lane_sending import check_size, declare_queue, send_slots
from celery_lockable.limits.passing import Passing
from celery_lockable.limits.protocol import Received, Sending
from celery_lockable.limits.stand_in import PublishOptions, StandIn
from celery_lockable.model.header import Header, LanePart
from celery_lockable.model.parked import Parked
from celery_lockable.model.second_calls import Debounce
from celery_lockable.model.verdicts import Drop, Ending, Verdict, Why
from celery_lockable.store import Store, second_calls
from celery_lockable.store.lanes import Joining, Lane
from celery_lockable.store.lease import new_token
from celery_lockable.store.refusals import MessageTooLarge
from celery_lockable.store.second_calls import InBurst, Newcomer, Stored
from celery_lockable.values import MAX_COUNT

_MOST_KEYS = 1000


class _Seen(NamedTuple):
    """A burst that this process has lately added to."""

    task_id: str = ""
    probably_lasts_until: float = 0
    declared: object = None  # the queues that have been declared for it


_bursts: dict[tuple[object, str, str, str], _Seen] = {}


class WrongBurst(Exception):
    """A stand-in raises this through Celery if the message was made with the wrong task id."""


def _while_waiting(header: Header, task_id: str, part: Debounce, call: str) -> Header:
    """The header of the stored message. It carries the call's own, if the call will move on to another lane."""
    then = replace(header, id=task_id, debounce=None) if header.lane else None
    lane = LanePart(part.lane, MAX_COUNT, call)
    return Header(header.task, task_id, header.retries, lane=lane, sent_at=header.sent_at, then=then)


async def _store(
    store: Store,
    header: Header,
    part: Debounce,
    message: Parked,
    whose_id: Literal["first", "later", "own"],
    how: Joining,
) -> Stored:
    assert header.lane
    check_size(store.settings, header.task, header.lane, message)
    new = Newcomer(header.lane.call, header.id, header.task, message.encode(), header.sent_at or time())
    stored = await second_calls.debounce(
        Lane(store, part.lane),
        new,
        whose_id,
        how,
        period=part.period,
        max_wait=part.max_wait,
        moves_on=bool(header.then),
    )
    if stored.status is InBurst.LATER:
        signals.call_debounced.send(sender=header.task, key=part.key, task_id=header.id)
    return stored


class OutgoingBurst:
    """Adds one call to its burst, whose callers all get the same task id.

    Celery needs that id to make the message, so we use the one that we last saw. If the burst has changed since,
    Redis refuses the message, and the caller tries again.
    """

    def __init__(self, call: Sending, part: Debounce) -> None:
        self._call, self._part, self._store = call, part, call.store
        self._key = (call.store.server, call.store.keys.root, part.lane, call.header.task)
        self.is_duplicate = False

    def next_try(self) -> Header:
        """Return the header to publish the call with, through :meth:`stand_in`."""
        known, until, self._declared = _bursts.pop(self._key, _Seen())
        if monotonic() >= until:
            self._declared = None
            lane = Lane(self._store, self._part.lane)
            known = self._store.run(second_calls.burst_id(lane, self._call.header.task)) or ""
        header, self.is_duplicate = self._call.header, bool(known)
        self._header = _while_waiting(header, known or header.id, self._part, new_token())
        return self._header

    def stand_in(self, real: Producer) -> Producer:
        return StandIn(real, self._take)

    def _take(self, producer: Producer, message: Parked, options: PublishOptions) -> bool:
        if (queues := [entity.name for entity in options.get("declare") or ()]) != self._declared:
            declare_queue(producer, options)
        asked_at, store = monotonic(), partial(_store, self._store, self._header, self._part, message)
        stored = self._store.run(store("later" if self.is_duplicate else "first", Joining()))
        if stored.status is InBurst.WRONG:
            raise WrongBurst
        if len(_bursts) >= _MOST_KEYS:
            _bursts.clear()
        _bursts[self._key] = _Seen(self._header.id, asked_at + stored.due_in, queues)
        return True


def for_message(received: Received) -> list[ArrivingCall]:
    return [ArrivingCall(received, received.header.debounce)] if received.header.debounce else []


class ArrivingCall(Passing):
    """A message whose sender did not debounce it, as with plain ``send_task``. It goes no further than its burst."""

    arrival_order = -10

    def __init__(self, received: Received, part: Debounce) -> None:
        self._received, self._part, self._lane = received, part, Lane(received.store, part.lane)
        self._dedup_key = received.attempt or received.header.id
        self.line = part.lane

    async def on_receive(self) -> Verdict:
        received = self._received
        header = _while_waiting(received.header, received.header.id, self._part, received.delivery_id)
        message, how = Parked.from_delivery(received.message, header), Joining(self._dedup_key, received.first_delivery)
        try:
            stored = await _store(received.store, header, self._part, message, "own", how)
        except MessageTooLarge as error:
            return failure(received.app, received.message, error)
        await send_slots(received.app, self._lane, stored.slots, received.producer)
        return Drop(Why.PARKED, f"it is debounced under {self._part.key!r}")

    async def release(self, ending: Ending) -> None:
        if self._received.message.acknowledged and ending is not Ending.AGAIN:
            await self._lane.shorten_dedup_key(self._dedup_key)
