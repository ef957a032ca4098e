"""The caller's side of debounce. A burst is one delayed call, which each later call replaces and puts off."""

from __future__ import annotations

from dataclasses import replace
from time import monotonic
from typing import NamedTuple

from celery_lockable.compat.types import Producer
from celery_lockable.limits.additions import add, describe_call
from celery_lockable.limits.intercepting_producer import InterceptingProducer, PublishOptions
from celery_lockable.limits.protocol import Sending
from celery_lockable.limits.scheduled_sending import declare_queue, nudge_if_asked
from celery_lockable.model.header import Header
from celery_lockable.model.second_calls import Debounce
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.store.scheduler import Scheduler

_MOST_KEYS = 1000


class _Seen(NamedTuple):
    """A burst that this process has lately added to."""

    task_id: str = ""
    probably_lasts_until: float = 0
    declared: object = None  # the queues that have been declared for it


_bursts: dict[tuple[object, str, str, str], _Seen] = {}


class WrongBurst(Exception):
    """An intercepting producer raises this through Celery if the message was made with the wrong task id."""


class OutgoingBurst:
    """Adds one call to its burst, whose callers all get the same task id.

    Celery needs that id to make the message, so we use the one that we last saw. If the burst has changed since,
    Redis refuses the message, and the caller tries again.
    """

    def __init__(self, call: Sending, part: Debounce) -> None:
        self._call, self._part, self._store = call, part, call.store
        self._key = (call.store.server, call.store.keys.root, part.key, call.header.task)
        self.is_duplicate = False

    def next_try(self) -> Header:
        """Return the header to publish the call with, through :meth:`intercept`."""
        known, until, self._declared = _bursts.pop(self._key, _Seen())
        if monotonic() >= until:
            self._declared = None
            known = self._store.run(Scheduler(self._store).burst_id(self._part.key, self._call.header.task)) or ""
        self.is_duplicate = bool(known)
        self._header = replace(self._call.header, id=known or self._call.header.id)
        return self._header

    def intercept(self, real: Producer) -> Producer:
        return InterceptingProducer(real, self._take)

    def _take(self, producer: Producer, message: StoredMessage, options: PublishOptions) -> bool:
        app, store, asked_at = self._call.app, self._store, monotonic()
        if (queues := [entity.name for entity in options.get("declare") or ()]) != self._declared:
            declare_queue(producer, options)
        new = describe_call(app, store.settings, self._header, message, options.get("expiration"))
        assert new.burst
        new.publishes, new.burst["expects"] = True, self._header.id if self.is_duplicate else ""
        answer = store.run(add(store, self._header, new, message))
        if answer.status == "wrong":
            raise WrongBurst
        if len(_bursts) >= _MOST_KEYS:
            _bursts.clear()
        _bursts[self._key] = _Seen(self._header.id, asked_at + answer.due_in / 1000, queues)
        nudge_if_asked(self._call, producer, new, message, answer)
        return True
