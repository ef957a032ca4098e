"""The caller's side of a burst or a batch. Each is one delayed call, and all of its callers get that call's task id.

A later call takes the place of a burst's call and puts it off, or adds its items to a batch's call.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

from celery.exceptions import Ignore

from celery_lockable.compat.types import Producer
from celery_lockable.errors import RedisUnavailable
from celery_lockable.limits.sending import InterceptingProducer, PublishOptions, Sending
from celery_lockable.model.header import Header
from celery_lockable.model.second_calls import Debounce
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.scheduled_calls.scheduled_sending import declare_queue, nudge_if_asked
from celery_lockable.scheduler import Addition, Scheduler, batches, debounce
from celery_lockable.scheduler.additions import add, describe_call, most_waiting
from celery_lockable.scheduler.batches import Batch
from celery_lockable.store.lease import millis

_MOST_KEYS = 1000
#: What Redis has said of a burst or a batch is taken to hold for at least this many seconds.
_FRESH_SECONDS = 0.05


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
            declare_queue(producer, options)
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
        nudge_if_asked(self._call, producer, new, message, answer)
        return True

    def _describe_batch(self, new: Addition, batch: Batch, message: StoredMessage) -> None:
        """Complete ``new``. Its ``copy_key`` keeps the items from being added twice if Redis's reply is lost."""
        settings = self._store.settings
        new.batch = batches.describe_contribution(settings, self._header, batch, new, message)
        new.most_parked, new.copy_key = most_waiting(self._call.app, settings, self._header), new.id
        if not self._call.tolerates_outage():  # otherwise a copy may yet come through the broker
            new.copy_ms = millis(settings.lease)
