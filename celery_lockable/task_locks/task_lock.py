"""The worker's side of a task lock. The lock comes with the message, and is freed as its mode says."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic, time

from celery_lockable.compat.requests import before_a_kill_is_recorded, error_of, has_succeeded
from celery_lockable.compat.types import App
from celery_lockable.errors import ArgumentsDiffer, ConfigurationError, LockableError, TaskLocked
from celery_lockable.limits.failure import cancelled, failure, seconds_to_remember_cancel
from celery_lockable.limits.protocol import LeasedLimit, Received, Start
from celery_lockable.limits.running import Grant, SharedResult
from celery_lockable.model.header import CallPart, Header, LockPart
from celery_lockable.model.message import delay_of, has_expired, longest_wait, request_in
from celery_lockable.model.task_class import class_option
from celery_lockable.model.verdicts import GRANTED, STALE, Cause, Drop, Ending, Room, Verdict, Wait
from celery_lockable.outcome import Conflict, call_on_locked, report_rejection
from celery_lockable.scheduler import Scheduler
from celery_lockable.scheduler.additions import add
from celery_lockable.store import Store
from celery_lockable.store.commands import BlockingCall, Command, Service
from celery_lockable.store.lease import millis, new_token
from celery_lockable.store.refusals import MessageTooLarge
from celery_lockable.task_locks import joining, success
from celery_lockable.task_locks.claims import (
    ANY_HOLDER,
    WHILE_STORED,
    Begin,
    Begun,
    ClaimState,
    Earlier,
    Holder,
    TaskLease,
    TaskLock,
    claim_of,
)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_COMPLETED = Drop(Cause.COMPLETED, "another delivery of it has run")
_REDIS_ENDINGS = {Ending.DONE: "done", Ending.AGAIN: "again", Ending.STORED: "stored", Ending.DIED: "died"}


def for_message(received: Received, *, is_reconnecting: Callable[[], bool]) -> list[MessageLock]:
    return [MessageLock(received, received.header.lock, is_reconnecting)] if received.header.lock else []


def _let_a_resend_in(store: Store, lock: TaskLock, grant: Grant) -> None:
    """Stop a killed body's claim from keeping calls out. This blocks, as Celery's report of the failure then does."""
    with suppress(LockableError):
        store.run(lock.mark_revoked(grant.task_id))


class RunLock(LeasedLimit):
    """The lock of a call that was accepted, held by whoever will run it: a worker, or an eager caller."""

    arrival_order = start_order = 10

    def __init__(self, app: App, store: Store, header: Header, part: LockPart) -> None:
        self._app, self._part, self._held = app, part, TaskLease(store, part.key, claim_of(header, part))
        super().__init__(store, self._held.lease)
        #: Whether the lock keeps other calls out until the body starts.
        self._excludes = part.mode == "finished" or (part.mode == "started" and not header.retries)
        self._asked = self._waits_for_itself = False
        self._pause = _FIRST_PAUSE
        #: What this call awaits in the scheduler, and what other calls await that its end must wake.
        self._sleeps_in: str | None = None
        self._to_wake: str | None = None
        #: The result of the success that the call has found under its lock as it starts.
        self._shared: SharedResult | None = None

    async def take_over(self, *, first_delivery: bool = False, delay: float = 0) -> Verdict:
        """Take over the call's claim on the lock, and start renewing it. Drop a call that has run or is cancelled."""
        self._asked = True
        self._restart_lease()
        eta = time() + delay if delay else None
        answer = await self._held.receive(locks=self._excludes, first_delivery=first_delivery, eta=eta)
        if isinstance(answer, Begin):
            return self._drop_for(answer)
        if self._part.keeps:
            self._part.since = self._part.since or answer
        self._start_renewal()
        if self._held.index.is_apart:
            await self._held.index.note(delay + self._store.settings.queued_period)
        return GRANTED

    def _drop_for(self, answer: Begin) -> Drop:
        return _COMPLETED

    async def reserve(self, start: Start) -> Verdict:
        asked_at = monotonic()
        answer = await self._held.begin(shares_success=bool(self._part.keeps))
        if isinstance(answer, Begun):
            self._note_renewal(asked_at)
            self._fence, self._shared = answer.fence, None
            if holder := answer.success:
                read = partial(success.result_of, self._app, self._part, holder)
                self._shared = await BlockingCall(Service.BACKEND, read)
            return GRANTED
        if answer is Begin.LOST:  # an accepted call is never skipped, so it asks for the lock again
            self._store.renewer.report_lost(self._lease)
            self._lease.token = new_token()
            if isinstance(verdict := await self.take_over(), Drop):
                return verdict
        if answer in (Begin.COMPLETED, Begin.CANCELLED):
            return self._drop_for(answer)
        pause, self._pause = self._pause, min(self._pause * 2, _LONGEST_PAUSE)
        return Wait(pause, f"another run under the lock {self._part.key!r} to end", self._room_for(answer, pause))

    def _room_for(self, answer: Begin, pause: float) -> Room | None:
        """Return how the call can wait in Redis, or None if it should wait in the worker.

        A retry often arrives just before the attempt that sent it ends, so that wait begins in the worker.
        """
        if answer is Begin.LOST or (answer is Begin.WAIT and pause < _LONGEST_PAUSE):
            return None
        self._waits_for_itself = answer is Begin.WAIT
        awaited = f"task {self._held.claim.task_id}" if self._waits_for_itself else f"lock {self._part.key}"
        # A holder that dies wakes nobody, so the first waiter also looks for itself.
        return Room(self._lease.seconds / 3, "lock", awaited, partial(setattr, self, "_sleeps_in", awaited))

    def commit(self, grant: Grant) -> None:
        super().commit(grant)
        if self._part.mode == "finished":
            grant.after_body = self._held.finish()
        if self._shared:
            grant.shared = self._shared
        elif self._part.keeps:
            mark = self._mark_success()
            grant.on_success = (mark.keys, mark.args[:-1])

    def _mark_success(self) -> Command[None]:
        return self._held.succeed(self._part.since, self._part.keeps)

    async def undo(self) -> None:
        await self._held.undo(lock_again=self._excludes and self._part.mode == "started")

    async def release(self, ending: Ending) -> None:
        self._stop_renewal()
        if self._asked:
            seconds, if_cancelled = self._seconds_to_keep(ending), self._seconds_to_keep_a_cancel()
            self._to_wake = await self._held.end(self._word_for(ending), seconds, if_cancelled, self._sleeps_in or "")
            if self._held.index.is_apart and ending in (Ending.DONE, Ending.DIED):
                await self._held.index.forget()

    def _word_for(self, ending: Ending) -> str:
        return "copy" if ending is Ending.STORED and self._waits_for_itself else _REDIS_ENDINGS[ending]

    def _seconds_to_keep(self, ending: Ending) -> float:
        """How long Redis remembers a completed call, or keeps the lock of one that will be delivered again."""
        return self._lease.seconds

    def _seconds_to_keep_a_cancel(self) -> float:
        return self._lease.seconds


class MessageLock(RunLock):
    """The lock of a message in a worker. If the sender did not take it, the worker does, or skips the call."""

    def __init__(self, received: Received, part: LockPart, is_reconnecting: Callable[[], bool]) -> None:
        super().__init__(received.app, received.store, received.header, part)
        self._received, self._is_reconnecting = received, is_reconnecting
        self._lock = TaskLock(received.store, part.key)
        self._accepted_here = False
        self._scheduler, self._was_added = Scheduler(received.store), False
        # A call that the scheduler has started goes back to Redis to wait, and comes again as a new delivery.
        # Its pause would so begin afresh each time, and never grow.
        if received.start:
            self._pause = _LONGEST_PAUSE

    async def on_receive(self) -> Verdict:
        if self._part.keeps and (task := self._app.tasks.get(self._received.header.task)):
            try:
                success.check_period(task, self._part.keeps)
            except ConfigurationError as error:
                await self._lock.withdraw(self._held.claim)
                return failure(self._app, self._received.message, error)
        if self._received.header.retries and self._part.mode == "period":
            self._part.admitted = True
        elif self._part.admitted and self._part.mode == "period" and self._part.period > self._lease.seconds:
            # Its caller may have died, or lost Redis, before it could give the lock its whole period.
            await self._lock.sent(self._held.claim, ClaimState.PERIOD, self._part.period)
        if self._part.mode != "period" and has_expired(self._app, self._received.fields):
            self._part.admitted, self._excludes = True, False  # it will be discarded, so it must keep no call out
        if not self._part.admitted:
            answer = await self._admit()
            if isinstance(answer, Holder):
                if joined := await self._join(answer):
                    return joined
                return Drop(Cause.REFUSED, f"the lock {self._part.key!r} is held", partial(self._skip, answer))
            if answer is Earlier.COMPLETED:
                return _COMPLETED
            self._part.admitted = self._accepted_here = True
            self._received.first_delivery &= answer is not Earlier.ACCEPTED
        delay = delay_of(self._received.app, self._received.fields)
        return await self.take_over(first_delivery=self._received.first_delivery, delay=delay)

    def _drop_for(self, answer: Begin) -> Drop:
        return cancelled(self._received.app, self._received.message) if answer is Begin.CANCELLED else _COMPLETED

    def commit(self, grant: Grant) -> None:
        super().commit(grant)
        if self._part.keeps:
            before_a_kill_is_recorded(self._received.message, partial(_let_a_resend_in, self._store, self._lock, grant))

    async def store_call(self, wait: Wait, room: Room) -> Drop | None:
        """Add the call to the scheduler to wait. The call has only this lock, so the scheduler does not have it yet."""
        header = replace(self._received.header, call=CallPart(self._received.delivery_id))
        if drop := await self._wait_in_redis(header, room):
            room.on_stored()
        return drop

    async def _wait_in_redis(self, header: Header, room: Room | None = None) -> Drop | None:
        """Add the call to the scheduler and drop this delivery. Return None if the call is too large for Redis."""
        received = self._received
        new, message = received.as_addition(header)
        new.copy_key, new.first_delivery = self._part.ticket, received.first_delivery
        new.call["redeliveries"] = int(received.redelivered) or None
        if room:
            new.why, new.awaits, new.delay = room.why, room.awaits, millis(room.seconds)
        try:
            answer = await add(self._store, header, new, message)
        except MessageTooLarge:
            return None
        self._was_added = True
        return STALE if answer.status == "gone" else Drop(Cause.STORED, "it waits in Redis")

    async def release(self, ending: Ending) -> None:
        if self._part.keeps and self._committed and not self._shared and has_succeeded(self._received.message):
            await self._mark_success()  # in case the pool could not reach Redis
        await super().release(ending)
        start, woken = self._received.start, set()
        while self._to_wake:
            woken.add(self._to_wake)
            await self._scheduler.wake(self._to_wake)
            self._to_wake = await self._held.next_sleeper()
        if start and start.awaited and start.awaited not in woken and not self._sleeps_in:  # others may wait behind it
            await self._scheduler.wake(start.awaited)
        if self._was_added and self._received.message.acknowledged and ending is not Ending.AGAIN:
            await self._scheduler.forget_copy(self._part.ticket, after=self._lease.seconds)
        if self._accepted_here and ending is not Ending.AGAIN:
            await self._lock.settle_message(self._part.ticket, self._received.delivery_id)
        if self._asked and self._part.mode == "period" and ending in (Ending.DONE, Ending.DIED):
            await self._note_result_expiry()

    def _word_for(self, ending: Ending) -> str:
        """Return "failed" for a call from the scheduler that has failed, so that the lock lets it be delivered again.

        The scheduler may have taken this worker for dead. It then ignores this failure and delivers the call again.
        That second run must happen, or no failure would be kept.
        """
        call = self._received.header.call
        has_failed = ending is Ending.DONE and self._committed and error_of(self._received.message)
        return "failed" if has_failed and call and call.ticket else super()._word_for(ending)

    async def _admit(self) -> Holder | Earlier | None:
        """Take the lock for a call whose sender did not. Return the holder if the call is a duplicate.

        A retry is never skipped. A call from the scheduler, or a replacement, is not kept out by its own id.
        """
        received, header, part = self._received, self._received.header, self._part
        follows_itself = (header.call and header.call.ticket) or received.fields.get("replaced_task_nesting")
        shares_with = ANY_HOLDER if header.retries else header.id if follows_itself else ""
        # Reuse the producer's request id. Its own request may reach a stalled Redis late, and must be no conflict.
        request_id = received.delivery_id if received.attempt else part.ticket
        state, seconds = ClaimState.PERIOD, part.period
        if part.mode != "period":
            state, seconds = ClaimState.SENDING, self._lease.seconds  # until `take_over`, a moment from now
        claim, delivery = self._held.claim, (received.delivery_id, received.redelivered)
        command = self._lock.admit_message(claim, state, seconds, request_id, shares_with, *delivery)
        return await success.admit(received.app, self._lock, part, command)

    async def _join(self, holder: Holder) -> Drop | None:
        """Make a duplicate wait in Redis for the holder's result. Return None if it does not, or cannot, join."""
        received, header = self._received, self._received.header
        senders = (received.fields.get("parent_id"), received.fields.get("root_id"))
        may_join = header.joins and holder.task_id != header.id and joining.may_wait_for(holder, senders)
        if not may_join or success.has_other_arguments(self._part, holder):
            return None
        if drop := await self._wait_in_redis(joining.header_for(header, holder, received.delivery_id)):
            joining.announce(header, self._part.key, holder)
        return drop

    def _skip(self, holder: Holder) -> None:
        """Report a duplicate as rejected, and call its task's ``on_locked`` if that is a function."""
        app, header, request = self._received.app, self._received.header, request_in(self._received.message)
        args, kwargs = (request.args, request.kwargs) if request else ((), {})
        conflict = Conflict(self._part.key, holder.task_id, holder.ttl, tuple(args), dict(kwargs))
        error = ArgumentsDiffer if success.has_other_arguments(self._part, holder) else TaskLocked
        report_rejection(app, header.task, conflict, None if holder.task_id == header.id else request, error)
        if request and callable(on_locked := class_option(app.tasks.get(header.task), "on_locked")):
            call_on_locked(on_locked, conflict, has_caller=False)

    async def _note_result_expiry(self) -> None:
        """If the period will outlast the call's result, tell later duplicates not to wait for that result."""
        lifetimes = (success.result_lifetime(self._app, it) for it in ("result_expires", "result_failure_expires"))
        if (seconds := min(filter(None, lifetimes), default=self._part.period)) < self._part.period:
            await self._lock.note_result_expiry(self._received.header.id, seconds)

    def _seconds_to_keep_a_cancel(self) -> float:
        return seconds_to_remember_cancel(self._received)

    def _seconds_to_keep(self, ending: Ending) -> float:
        if ending not in (Ending.AGAIN, Ending.STORED):
            return self._lease.seconds
        if ending is Ending.STORED or self._received.start:
            return WHILE_STORED
        wait = longest_wait(self._received.app, self._part.period, self._received.fields)
        # After a lost connection, a Redis broker may keep the message from everyone until its visibility timeout.
        return min(wait, self._lease.seconds) if ending is Ending.AGAIN and self._is_reconnecting() else wait
