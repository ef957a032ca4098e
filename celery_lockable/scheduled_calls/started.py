"""A call that the scheduler has started in this worker. It holds all of its limits, and the worker renews them."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from time import monotonic
from typing import Literal

from celery_lockable.compat.messages import LocalMessage
from celery_lockable.compat.requests import error_of
from celery_lockable.compat.types import App, Message, Producer
from celery_lockable.errors import RedisUnavailable
from celery_lockable.limits.protocol import Limit, Start
from celery_lockable.limits.running import Grant
from celery_lockable.locks.semaphores import Kind, PermitRequest, Wanted
from celery_lockable.model.header import HEADER, CallPart, Header
from celery_lockable.model.routes import broker_of
from celery_lockable.model.stored_message import StoredMessage
from celery_lockable.model.task_class import class_option
from celery_lockable.model.verdicts import GRANTED, STALE, Cause, Drop, Ending, Room, Verdict, Wait
from celery_lockable.scheduled_calls import keeping
from celery_lockable.scheduled_calls.arriving import report_forgotten
from celery_lockable.scheduler import Handed, Report, Scheduler
from celery_lockable.scheduler.additions import add, describe_received, in_schedulers_order
from celery_lockable.store import Store
from celery_lockable.store.commands import BlockingCall, Service
from celery_lockable.store.lease import Lease, millis
from celery_lockable.task_locks.claims import TaskLock, claim_of

logger = logging.getLogger(__name__)

#: A start under a rate is given back if its body has not begun after this long, or it might bunch with later ones.
_RATE_SECONDS = 0.5

#: Gets the scheduler's status for a report, and returns any work that follows from it.
Then = Callable[[str], Awaitable[None] | None]
#: Puts a report in the worker's next step, from any thread.
Reporter = Callable[[Report, Then], None]


class TakenMessage(LocalMessage):
    """A call's stored message, which this worker took from Redis and not from the broker."""

    is_rejected = False


class Holds:
    """What one start holds: the call's own lease, and a permit of each lock and semaphore."""

    def __init__(self, app: App, store: Store, call: Handed, header: Header | None, asked_at: float) -> None:
        self.call, self._store, self._header = call, store, header
        self._is_replaceable = bool(
            (header and header.replaces) or class_option(app.tasks.get(call.task), "concurrency_replace")
        )
        self._leases = [Scheduler(store).lease(call)]
        self._permits: list[tuple[Wanted, Lease, int, bool]] = []
        for limit, taken in zip(in_schedulers_order(header.limits if header else ()), call.taken, strict=False):
            if not limit.rate:
                wanted = Wanted(Kind(limit.kind), limit.name, limit.limit)
                lease = PermitRequest(store, wanted, str(call.token), limit.lease or store.settings.lease).lease
                self._leases.append(lease)
                self._permits.append((wanted, lease, int(taken), limit.reentrant))
        for lease in self._leases:
            lease.renewed = asked_at
        self.resume_renewal()

    @property
    def are_valid(self) -> bool:
        return all(lease.valid for lease in self._leases)

    def add_to(self, grant: Grant) -> None:
        grant.add(self._leases[0], int(self.call.fence))
        for _, lease, fence, _ in self._permits:
            grant.add(lease, fence)
        grant.permits += self._permits
        grant.rates = [limit for limit in self._header.limits if limit.rate] if self._header else []
        grant.started_at = self.call.started_at
        grant.start, grant.is_replaceable = self.call.token if self.call.lane else None, self._is_replaceable

    def resume_renewal(self) -> None:
        for lease in self._leases:
            self._store.renewer.keep(lease)

    def suspend_renewal(self) -> None:
        for lease in self._leases:
            self._store.renewer.drop(lease)

    def end(self, *, has_run: bool) -> None:
        """Note that no body needs these holds any more. Call :meth:`suspend_renewal` once Redis has been told so.

        They are renewed until then, or Redis might take a finished call for an interrupted one, and run it again.
        """
        for lease in self._leases:
            if has_run and not lease.valid:  # after a freeze, the renewer may not have noticed yet
                self._store.renewer.report_lost(lease)
            lease.is_over = True

    @contextmanager
    def lapsing_on_error(self) -> Iterator[None]:
        """Stop renewing if the block fails, as nothing else would then tell Redis of the end."""
        try:
            yield
        except BaseException:
            self.suspend_renewal()
            raise


def how_it_ended(ending: Ending, *, has_run: bool) -> Literal["done", "again", "back", "died"]:
    """Translate a delivery's ending into the word that the scheduler's report uses."""
    if ending is Ending.AGAIN:
        return "again" if has_run else "back"
    return "died" if ending is Ending.DIED and has_run else "done"


async def after_report(
    app: App, store: Store, call: Handed, message: Message | None, header: Header | None, how: str, status: str
) -> None:
    """Act on the scheduler's answer to a report: if Redis no longer has a call that must still run, add it again.

    It gets its old place. A lapsed start keeps its permits, whose leases may be much longer, so release those first.
    """
    for limit in header.limits if header and status != "ok" else ():
        if not limit.rate:
            wanted = Wanted(Kind(limit.kind), limit.name, limit.limit)
            await PermitRequest(store, wanted, str(call.token), store.settings.lease).give_up()
    if status == "forgotten":
        report_forgotten(call.task, call.lane)
    if status not in ("lapsed", "forgotten") or how not in ("back", "again") or header is None or message is None:
        return
    if status == "lapsed":
        logger.warning(
            "%s[%s] was recorded as failed while this worker could not reach Redis. It had not started, so it waits "
            "again.",
            call.task,
            call.task_id,
        )
    header = replace(header, call=CallPart(call.id), replaces=None, debounce=None)
    new, stored = describe_received(app, store.settings, header, message, call.queue_name, call)
    new.is_new, new.copy_key = False, call.id if status == "forgotten" else call.token
    await add(store, header, new, stored)
    await Scheduler(store).forget_copy(str(new.copy_key), after=store.settings.lease)


class Started(Limit):
    """Holds a started call's limits, and reports its end. ``header`` is None if this worker cannot read it."""

    # Last but for a serial queue, so that it is the first to be asked to store the call.
    arrival_order = start_order = 40

    def __init__(
        self,
        app: App,
        store: Store,
        call: Handed,
        message: Message,
        header: Header | None,
        *,
        asked_at: float,
        round_trip: float,
        report: Reporter,
        producer: Callable[[], Producer],
        on_end: Callable[[Started], None],
    ) -> None:
        self.call, self.header, self._app, self._store, self._message = call, header, app, store, message
        self._holds = Holds(app, store, call, header, asked_at)
        self._report, self._producer, self._on_end = report, producer, on_end
        self._stale_at = asked_at + _RATE_SECONDS + 8 * round_trip
        self._has_run = self._has_body = self._is_over = False
        self.is_taken = isinstance(message, TakenMessage)

    @property
    def needs_its_pool_slot(self) -> bool:
        """Whether the call counts as using a pool slot.

        A call that is held up outside a body, as by a slow result backend, keeps no slot from other tasks.
        """
        return self._has_body or monotonic() < self._stale_at

    async def reserve(self, start: Start) -> Verdict:
        has_rate = self.header is not None and any(limit.rate for limit in self.header.limits)
        if self._holds.are_valid and not (has_rate and monotonic() > self._stale_at):
            return GRANTED
        return Wait(0, "a new start, as this one is too old")

    def commit(self, grant: Grant) -> None:
        self._has_run, self._has_body = True, grant.shared is None  # a joined call only stores its holder's result
        self._holds.add_to(grant)

    async def store_call(self, wait: Wait, room: Room) -> Drop:
        """Give the call back to the scheduler, as another limit makes it wait. It keeps its rank and lane slot."""
        call, header = self.call, self.header
        ms = millis(room.seconds) if room.seconds else None
        report = Report(str(call.token), call.ticket, "back", ms, room.awaits, room.why, room.leader)
        message = b""
        if header and (header.lock or header.joined):  # the header may now say that its lock is taken
            message = StoredMessage.from_delivery(self._message, replace(header, call=CallPart(call.id))).encode()
        self._end()
        # Only this script can change the stored message. But a closing worker does not wait out an outage for it, so
        # the next step reports the same again. That step also finds another call for the pool slot.
        status = ""
        with self._holds.lapsing_on_error(), suppress(RedisUnavailable):
            status = (await Scheduler(self._store).end(report, message)).status
        self._send(report)
        if status == "gone":  # it ended while this worker was held up, so its task lock must not wait for it
            return STALE
        room.on_stored()
        return Drop(Cause.STORED, f"it waits for {wait.reason}")

    async def release(self, ending: Ending) -> None:
        if self._is_over:
            return self._on_end(self)
        self._end()
        with self._holds.lapsing_on_error():
            await self._settle(ending)
        self._report_as(ending)

    async def _settle(self, ending: Ending) -> None:
        """Do what must come before the report: reject the message, free a lock, or keep a failed call."""
        message = self._message
        if isinstance(message, TakenMessage) and message.is_rejected and broker_of(self._app).kind == "amqp":
            await BlockingCall(Service.BROKER, self._send_to_be_rejected, until_it_works=True)
        header, is_refused = self.header, ending is Ending.DONE and not self._has_run
        if is_refused and header and header.lock and header.lock.mode != "period":
            # A call that is refused as it arrives has no limit to free the lock that it kept while it waited.
            await TaskLock(self._store, header.lock.key).withdraw(claim_of(header, header.lock))
        if ending is Ending.DONE:  # first, so that no other call gets the slot of a lane that must pause
            await keeping.settle_start(self._app, self._store, self.call, message, header)

    def report_finished(self) -> None:
        """Report a call that has run as done, without waiting for ``release``.

        The watchdog needs this, as a hung loop cannot release the call. If its lease lapsed, the call could run again.
        """
        needs_more = getattr(self._message, "is_rejected", False) or (
            error_of(self._message) and any(keeping.what_to_do(self._app, self._store, self.call.task, self.call))
        )
        if self._has_run and not (self._is_over or needs_more):
            self._is_over = True
            self._holds.end(has_run=True)
            self._report_as(Ending.DONE)

    def _report_as(self, ending: Ending) -> None:
        self._send(Report(str(self.call.token), self.call.ticket, how_it_ended(ending, has_run=self._has_run)))

    def _send(self, report: Report) -> None:
        def then(status: str) -> Awaitable[None] | None:
            self._holds.suspend_renewal()
            if status == "ok":
                return None
            return after_report(self._app, self._store, self.call, self._message, self.header, report.how, status)

        self._report(report, then)

    def _end(self) -> None:
        self._is_over = True
        self._holds.end(has_run=self._has_run)
        self._on_end(self)

    def _send_to_be_rejected(self) -> None:
        """Publish a copy of the message that tells its receiver to reject it, as only RabbitMQ can dead-letter one."""
        if self.header:
            copy = StoredMessage.from_delivery(self._message, self.header)
            copy.headers[HEADER] = replace(self.header, call=CallPart(self.call.id, is_rejected=True)).encode()
            copy.publish(self._producer())

    def suspend_renewal(self) -> None:
        self._holds.suspend_renewal()

    def resume_renewal(self) -> None:
        if not self._is_over:
            self._holds.resume_renewal()
