"""The caller's side of a scheduled call: adding it to the scheduler, and publishing it if it can start at once.

A burst or a batch is one delayed call, and all of its callers get that call's task id.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace
from time import monotonic, sleep, time
from typing import NamedTuple

from celery.exceptions import Ignore

from celery_lockable.compat.types import Producer
from celery_lockable.errors import LockableError, RedisUnavailable
from celery_lockable.limits.sending import InterceptingProducer, PublishOptions, Sending
from celery_lockable.model.header import HEADER, Header
from celery_lockable.model.message import delay_of
from celery_lockable.model.second_calls import Debounce
from celery_lockable.model.stored_message import PUBLISH_OPTIONS, StoredMessage
from celery_lockable.scheduled_calls import chores
from celery_lockable.scheduler import Addition, Answer, Handed, Scheduler, batches, debounce
from celery_lockable.scheduler.additions import add, check_size, describe_call, most_waiting
from celery_lockable.scheduler.batches import Batch
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import millis

logger = logging.getLogger(__name__)

#: A process remembers the task ids of this many bursts and batches.
_MOST_KEYS = 1000
#: What Redis has said of a burst or a batch is taken to hold for at least this many seconds.
_FRESH_SECONDS = 0.05


def _declare_queue(producer: Producer, options: PublishOptions) -> None:
    """Declare the call's queue now, as whoever publishes a stored call later may not know that queue.

    A retry must give the producer a new channel, as one of ``publish`` does. Beat keeps one producer for good.
    """
    retry, policy = options.get("retry", False), options.get("retry_policy") or {}
    for entity in options.get("declare") or ():
        declare = producer.maybe_declare
        if retry:
            declare = producer.connection.ensure(producer, declare, **policy)
        declare(entity, retry=retry, **policy)


def _nudge_if_asked(call: Sending, producer: Producer, new: Addition, message: StoredMessage, answer: Answer) -> None:
    """Publish a nudge if the scheduler asks for one. A failure is only logged, as the call is already stored."""
    if answer.nudge:
        is_certain, queue = new.group.route != "published", new.group.queue.partition("/")[2]
        exchange, routing_key = ("", queue) if is_certain else (message.exchange, message.routing_key)
        try:
            chores.nudge(call.app, producer, new.group.broker, routing_key, exchange)
        except Exception as error:
            logger.warning("Could not show the broker that calls wait for a worker: %s", describe(error))


class OutgoingCall:
    """A scheduled call that is being sent. It intercepts the message that Celery makes, and stores it in Redis."""

    def __init__(self, call: Sending) -> None:
        self._call, self._store, self._scheduler = call, call.store, Scheduler(call.store)
        # A retry follows the running attempt, in its slot. To change its lane or its limit, it comes as a new call.
        earlier = call.earlier
        self._after = earlier.call.token if earlier and earlier.call and earlier.lane == call.header.lane else None

    def intercept(self, real: Producer) -> Producer:
        return InterceptingProducer(real, self._take)

    def _take(self, producer: Producer, message: StoredMessage, options: PublishOptions) -> bool:
        """Try to store the call in Redis. If this returns False, it is published with no ticket for a worker to add."""
        call, header = self._call, self._call.header
        check_size(self._store.settings, header, message)
        delay = delay_of(call.app, call.options)
        if delay and not self._after:
            return False
        _declare_queue(producer, options)
        new = describe_call(call.app, self._store.settings, header, message, options.get("expiration"))
        new.publishes, new.accepted, new.after = True, call.is_already_accepted(), self._after
        new.changes_lane = call.earlier is not None and call.earlier.lane != header.lane
        new.delay = millis(delay) if delay else None
        if not new.accepted:
            new.most_parked = most_waiting(call.app, self._store.settings, header)
        # If Redis's reply is lost, the call is published as well. This key then keeps that copy from being added.
        new.copy_key = new.id if call.tolerates_outage() else None
        try:
            answer = self._add(new, message)
        except RedisUnavailable:
            if not call.tolerates_outage():
                raise
            if header.replaces and not header.order:  # our own clock is a better guess than its arrival at a worker
                options["headers"][HEADER] = replace(header, order=int(time() * 1e6)).encode()
            return False
        call.is_stored = True
        if new.copy_key:
            with suppress(RedisUnavailable):  # the call is accepted, and this key expires by itself
                self._store.run(self._scheduler.forget_copy(new.copy_key, after=0))
        self._follow_up(producer, message, options, answer)
        _nudge_if_asked(call, producer, new, message, answer)
        return True

    def _add(self, new: Addition, message: StoredMessage) -> Answer:
        """Add the call. A retry in a lane waits out an outage for one lease, as it would otherwise lose its slot."""
        deadline = monotonic() + (self._store.settings.lease if self._after and self._call.header.lane else 0)
        while True:
            try:
                return self._store.run(add(self._store, self._call.header, new, message))
            except RedisUnavailable:
                if monotonic() >= deadline:
                    raise
                sleep(0.1)

    def _follow_up(self, producer: Producer, message: StoredMessage, options: PublishOptions, answer: Answer) -> None:
        """Do the chores that adding the call has caused: publish it, and record the calls that it has replaced."""
        endings, lane = [chore for chore in answer.handed if chore.kind == "record"], self._call.header.lane
        for chore in answer.handed:
            if chore.kind == "publish":
                self._publish(producer, message, options, chore, has_replaced_others=bool(endings))
        with suppress(LockableError):  # the workers go on with what is left
            self._store.run(chores.record_all(self._call.app, self._store, endings))
            while answer.unfinished and lane and self._call.header.replaces:
                answer = self._store.run(self._scheduler.change_lane(lane.key))
                self._store.run(chores.record_all(self._call.app, self._store, answer.handed))

    def _publish(
        self,
        producer: Producer,
        message: StoredMessage,
        options: PublishOptions,
        chore: Handed,
        *,
        has_replaced_others: bool,
    ) -> None:
        """Publish the stored call's message. If the broker fails, take the call back and raise.

        A call that has replaced others, or that cannot be taken back, stays for the workers, and nothing is raised.
        """
        own = {name: options[name] for name in PUBLISH_OPTIONS if name in options}
        try:
            chores.with_ticket(message, self._call.header, replace(chore, copies=0)).publish(producer, **own)
        except Exception:
            with suppress(LockableError):
                if has_replaced_others or self._store.run(self._scheduler.withdraw(chore.id)).status != "cancelled":
                    return
            self._call.is_stored = False
            raise
        if chore.confirm:
            with suppress(LockableError):  # a worker would only publish it once more
                self._store.run(self._scheduler.chore_done(chore))


# Bursts and batches


class _Seen(NamedTuple):
    """A burst or a batch that this process has lately added to. No ``task_id`` means that none is open."""

    task_id: str = ""
    probably_lasts_until: float = 0
    declared: object = None  # the queues that have been declared for it


_seen: dict[tuple[object, str, str, str], _Seen] = {}


class WrongId(Ignore):  # type: ignore[misc]
    """An intercepting producer raises this through Celery if the message was made with the wrong task id.

    Sentry and ``tracing`` take an ``Ignore`` for no error.
    """


class OutgoingToShare:
    """Adds one call to its burst or its batch.

    Celery needs the shared task id to make the message, so we use the one that we last saw. If that has changed since,
    Redis refuses the message, and the caller tries again.
    """

    def __init__(self, call: Sending, shared: Debounce | Batch) -> None:
        self._call, self._shared, self._store = call, shared, call.store
        self._key = (call.store.server, call.store.keys.root, shared.key, call.header.task)
        #: Once the call is added: the task id that its caller gets.
        self.task_id = ""

    def next_try(self, *, is_last: bool) -> Header:
        """Return the header to publish the call with, through :meth:`intercept`.

        A batch does not keep a later caller's id. So on the last try a call joins it whatever its id is.
        """
        is_batch, own = isinstance(self._shared, Batch), self._call.header
        known, until, self._declared = _seen.pop(self._key, _Seen())
        self._expects = None if is_batch and is_last else known
        if self._expects is not None and monotonic() >= until:
            store, key = self._store, self._shared.key
            ask = batches.id_of_open_batch(store, key) if is_batch else debounce.id_of_open_burst(store, key, own.task)
            self._expects, self._declared = store.run(ask) or "", None
        self._header = replace(own, id=self._expects or own.id)
        return self._header

    def intercept(self, real: Producer) -> Producer:
        return InterceptingProducer(real, self._take)

    def _take(self, producer: Producer, message: StoredMessage, options: PublishOptions) -> bool:
        app, store, asked_at = self._call.app, self._store, monotonic()
        if (queues := [entity.name for entity in options.get("declare") or ()]) != self._declared:
            _declare_queue(producer, options)
        new = describe_call(app, store.settings, self._header, message, options.get("expiration"))
        new.publishes, new.expects = True, self._expects
        if isinstance(self._shared, Batch):
            self._describe_batch(new, self._shared, message)
        answer = store.run(add(store, self._header, new, message))
        if len(_seen) >= _MOST_KEYS:
            _seen.clear()
        until = asked_at + max(answer.due_in / 1000, _FRESH_SECONDS)
        _seen[self._key] = _Seen("" if answer.is_closed else answer.burst_id, until, queues)
        if answer.status == "wrong":
            raise WrongId
        self.task_id = answer.burst_id or self._header.id
        if new.batch and self._call.tolerates_outage():
            with suppress(RedisUnavailable):  # the call is accepted, and this key expires by itself
                store.run(Scheduler(store).forget_copy(new.id, after=store.settings.lease))
        _nudge_if_asked(self._call, producer, new, message, answer)
        return True

    def _describe_batch(self, new: Addition, batch: Batch, message: StoredMessage) -> None:
        """Complete ``new``. Its ``copy_key`` keeps the items from being added twice if Redis's reply is lost."""
        settings = self._store.settings
        new.batch = batches.describe_contribution(settings, self._header, batch, new, message)
        new.most_parked, new.copy_key = most_waiting(self._call.app, settings, self._header), new.id
        if not self._call.tolerates_outage():  # otherwise a copy may yet come through the broker
            new.copy_ms = millis(settings.lease)
