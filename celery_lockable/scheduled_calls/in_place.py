"""Runs a scheduled call on a serial queue. It waits for run limits in the worker, and its queue waits behind it."""

from __future__ import annotations

from dataclasses import replace
from time import monotonic

from celery_lockable.compat.messages import set_body
from celery_lockable.limits.protocol import Limit, Received, Start
from celery_lockable.limits.running import Grant
from celery_lockable.model.header import CallPart
from celery_lockable.model.routes import show_as_redelivered
from celery_lockable.model.verdicts import GRANTED, STALE, Cause, Drop, Ending, Verdict, Wait
from celery_lockable.scheduled_calls import keeping
from celery_lockable.scheduled_calls.arriving import Arriving
from celery_lockable.scheduled_calls.started import Holds, after_report, how_it_ended
from celery_lockable.scheduler import Handed, Report, Scheduler
from celery_lockable.scheduler.batches import whole_message
from celery_lockable.store.lease import new_token

#: The seconds before a call asks again for a permit, and the most seconds before it asks again for a rate.
_PERMIT_PAUSE, _LONGEST_PAUSE = 0.05, 0.5


class InPlace(Limit):
    """The limit that asks the scheduler to start a serial queue's call, again and again until the call may start.

    A call with a concurrency key already has its lane's slot. Redis knows any other call only while it is here.
    """

    # An old copy must be dropped before it takes a lock.
    arrival_order, start_order = 0, 5

    def __init__(self, received: Received) -> None:
        self._received, self._scheduler = received, Scheduler(received.store)
        self._call = received.header.call or CallPart(received.delivery_id)
        self._has_message = received.header.call is not None
        self._holds: Holds | None = None
        self._token: str | None = None
        self._start: Handed | None = None
        self._is_in_redis, self._has_run = self._has_message, False
        self._forgotten: Arriving | None = None

    async def on_receive(self) -> Verdict:
        if not self._has_message:
            return GRANTED
        answer = await self._scheduler.start(self._call.id, self._call.ticket, None)
        if answer.status != "later":
            return await self._without_call(answer.status)
        received = self._received
        (self._start,) = answer.handed
        if batch := self._start.message:
            whole = whole_message(received.app, batch)
            set_body(received.message, whole.plain_body, whole.headers.get("expires"))
        if answer.redeliveries:
            show_as_redelivered(received.app, received.message, str(received.queue), answer.redeliveries)
        return GRANTED

    async def reserve(self, start: Start) -> Verdict:
        received = self._received
        if not self._is_in_redis:
            await self._add_without_message()
        self._token, asked_at = self._token or f"{self._call.id}.{new_token()}", monotonic()
        answer = await self._scheduler.start(self._call.id, self._call.ticket, self._token)
        if answer.status == "started":
            self._start = answer.handed[0]
            self._holds = Holds(received.app, received.store, answer.handed[0], received.header, asked_at)
            if received.header.call:  # a retry finds this attempt through the header
                received.header.call.token = self._token
            return GRANTED
        self._token = None
        if answer.status == "later":
            pause = answer.wait / 1000 if answer.waits_for.startswith("rate:") and answer.wait else _PERMIT_PAUSE
            return Wait(min(pause, _LONGEST_PAUSE), "its run limits")
        if answer.status == "parked":  # it keeps its task lock, and gets a new message with its slot
            self._is_in_redis = False
            return Drop(Cause.STORED, "it waits in its lane again")
        if self._has_message:
            return await self._without_call(answer.status)
        self._is_in_redis = False  # the call has lapsed, or Redis has forgotten it
        return Wait(0, "its run limits")

    async def _add_without_message(self) -> None:
        self._call = CallPart(new_token())
        new, _ = self._received.as_addition(replace(self._received.header, call=self._call))
        new.call["has_no_message"], new.expires_in = True, None
        self._is_in_redis = True
        await self._scheduler.add(new, b"")

    async def _without_call(self, status: str) -> Verdict:
        """Handle a message whose call cannot start: drop it, or add the call again if Redis has lost it."""
        self._is_in_redis = False
        if status != "forgotten" or self._call.is_copy:
            return STALE
        self._forgotten = Arriving(self._received)
        return await self._forgotten.on_receive()

    def commit(self, grant: Grant) -> None:
        assert self._holds
        self._has_run = True
        self._holds.add_to(grant)

    async def undo(self) -> None:
        await self._end(Ending.AGAIN)

    async def release(self, ending: Ending) -> None:
        if self._forgotten:
            return await self._forgotten.release(ending)
        if ending is Ending.DONE and self._start and self._has_message:
            it = self._received
            await keeping.settle_start(it.app, it.store, self._start, it.message, it.header, is_waiting=not self._token)
        if self._token:
            return await self._end(ending)
        # The call never started. Unless its message comes back, it is over: it was revoked, say, or has expired.
        if self._is_in_redis and (ending in (Ending.DONE, Ending.STORED) or not self._has_message):
            await self._scheduler.withdraw(self._call.id)

    async def _end(self, ending: Ending) -> None:
        received, token, holds = self._received, self._token, self._holds
        self._token = self._holds = None
        if holds:
            holds.end(has_run=self._has_run)
        if token:
            how = how_it_ended(ending, has_run=self._has_run)
            try:
                answer = await self._scheduler.end(Report(token, self._call.ticket or "", how))
            finally:
                if holds:
                    holds.suspend_renewal()
            self._is_in_redis = self._has_message
            if holds:
                message = received.message if self._has_message else None
                await after_report(
                    received.app, received.store, holds.call, message, received.header, how, answer.status
                )

    def suspend_renewal(self) -> None:
        if self._holds:
            self._holds.suspend_renewal()

    def resume_renewal(self) -> None:
        if self._holds:
            self._holds.resume_renewal()
