"""Handles a message whose call the scheduler does not have yet: the worker adds the call and acknowledges it.

Such a message has a countdown, came by plain ``send_task``, or was sent while Redis was down.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic, time

from celery_lockable import signals
from celery_lockable.errors import LaneFull
from celery_lockable.limits.call_notes import Delayed, DelayedNote
from celery_lockable.limits.failure import cancelled, failure, seconds_to_remember_cancel
from celery_lockable.limits.protocol import Limit, Received
from celery_lockable.model.header import CallPart, Header
from celery_lockable.model.message import delay_of, request_in
from celery_lockable.model.routes import broker_of
from celery_lockable.model.verdicts import STALE, Cause, Drop, Ending, Verdict, Wait
from celery_lockable.outcome import has_result
from celery_lockable.scheduler import Scheduler
from celery_lockable.scheduler.additions import add, most_waiting
from celery_lockable.store.commands import BlockingCall, Service
from celery_lockable.store.lease import process_name
from celery_lockable.store.refusals import MessageTooLarge

logger = logging.getLogger(__name__)


def report_forgotten(task: str, lane: str | None) -> None:
    logger.error(
        "Redis has lost its record of %s, in a restart, a failover or a flush. Calls that waited there may be lost, "
        "and must then be made again. Calls that a broker or a worker has will still run.",
        f"the lane {lane!r}" if lane else f"a call of {task}",
    )
    signals.lane_lost.send(sender=task, key=lane or task)


class Arriving(Limit):
    """The limit that moves a received call to the scheduler once its ETA has come. The delivery is then dropped."""

    # After the task lock, which drops a duplicate.
    arrival_order = 20

    def __init__(self, received: Received) -> None:
        self._received, header = received, received.header
        self._scheduler = Scheduler(received.store)
        self._call = header.call or CallPart(received.delivery_id)
        self._is_forgotten, self._copy_key = self._call.ticket is not None, received.attempt or self._call.id
        self.order_key = (
            (header.debounce and header.debounce.key) or (header.lane and header.lane.key) or header.limits or None
        )
        # Until a call with an ETA is added, a purge finds it through this note. So does a cancel, if it has no lock.
        needs_note = received.fields.get("eta") and not self._is_forgotten
        self._note = DelayedNote(received.store, header.id, self._copy_key) if needs_note else None
        self._arrived_at, self._has_waited = monotonic(), self._is_forgotten

    async def on_receive(self) -> Verdict:
        received, header = self._received, self._received.header
        if self._is_forgotten and await self._is_over():
            return STALE
        if not self._has_waited and (delay := delay_of(received.app, received.fields)):
            self._has_waited = True
            return await self._wait(delay)
        if self._note and await self._note.take():
            return cancelled(received.app, received.message)
        header.call, header.sent_at = CallPart(self._call.id), header.sent_at or time()
        new, message = received.as_addition(header)
        new.copy_key, new.first_delivery = self._copy_key, received.first_delivery
        if received.attempt and not header.retries:
            new.most_parked = most_waiting(received.app, received.store.settings, header)
        try:
            answer = await add(received.store, header, new, message)
        except (LaneFull, MessageTooLarge) as error:
            return failure(received.app, received.message, error)
        return STALE if answer.status == "gone" else Drop(Cause.STORED, "it waits in Redis")

    async def _wait(self, delay: float) -> Verdict:
        """Wait for the ETA, after noting in Redis what a cancel or a replacing call must know of this call."""
        received, header = self._received, self._received.header
        key = header.lane.key if header.lane else header.limits[0].name if header.limits else header.task
        call = Delayed(
            self._copy_key,
            header.task,
            key,
            time() + delay,
            time(),
            process_name(),
            broker_of(received.app).name,
            bool(header.lane),
        )
        if self._note and await self._note.put(call, delay + received.store.settings.queued_period):
            return cancelled(received.app, received.message)
        if header.replaces and header.lane:
            sent = await self._scheduler.time_of_sending(header.lane.key, header.id, delay)
            header.order = header.order or sent
        return Wait(delay, "its ETA, and will then wait in Redis")

    async def _is_over(self) -> bool:
        """Report that Redis has lost the call, and return whether the result backend says that it has run.

        If it has not run, it is added afresh, but without replacing or debouncing other calls.
        """
        received, header = self._received, self._received.header
        report_forgotten(header.task, header.lane.key if header.lane else None)
        header.replaces = header.debounce = None
        with suppress(Exception):
            return bool(
                await BlockingCall(Service.BACKEND, partial(has_result, received.app, request_in(received.message)))
            )
        return False

    async def release(self, ending: Ending) -> None:
        received, header, settings = self._received, self._received.header, self._received.store.settings
        if ending is Ending.AGAIN:
            return
        if received.message.acknowledged:
            seconds = max(settings.lease, settings.queued_period) if self._may_have_copies() else settings.lease
            await self._scheduler.forget_copy(self._copy_key, after=seconds)
        if header.replaces and header.lane and received.fields.get("eta"):
            await self._scheduler.stop_expecting(header.lane.key, header.id)
        if self._note and ending is Ending.DONE:
            await self._note.take(seconds_to_remember_cancel(received))

    def _may_have_copies(self) -> bool:
        """Whether another copy of this message may still reach a worker.

        Redis and SQS deliver a message again while it awaits its ETA, and a busy worker may get to its copy late.
        """
        timeout = getattr(self._received.message.channel, "visibility_timeout", inf)
        was_sent_again = self._received.redelivered or monotonic() > self._arrived_at + timeout
        return self._is_forgotten or (bool(self._received.fields.get("eta")) and was_sent_again)


class AddingLimits(Limit):
    """Sends a started call back to the scheduler, to wait for the limits that its task declares.

    The call was stored without those limits because its sender lacked the task's code.
    """

    arrival_order = 20

    def __init__(self, received: Received, stored: Header) -> None:
        self._received, self._stored = received, stored

    async def on_receive(self) -> Verdict:
        received, call = self._received, self._stored.call
        assert call
        header = replace(received.header, call=CallPart(received.delivery_id), replaces=None, debounce=None)
        new, message = received.as_addition(header)
        new.after = call.token if header.lane == self._stored.lane else None
        await add(received.store, header, new, message)
        return Drop(Cause.STORED, "it waits for its task's limits")
