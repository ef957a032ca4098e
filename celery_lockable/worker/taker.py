"""Takes calls from the scheduler when the pool has room, and reports how they end.

One step is on its way at a time. It reports the calls that have ended since the last, and asks for the next ones, so a
lane needs one script for each call.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from celery_lockable.background.conversations import Conversations
from celery_lockable.background.loop import Loop
from celery_lockable.background.subscriber import Subscriber
from celery_lockable.compat import requests, shutdown
from celery_lockable.compat.consumer import Consumer
from celery_lockable.compat.pool import Pool
from celery_lockable.compat.types import App, Message
from celery_lockable.model.header import CallPart
from celery_lockable.model.routes import band_of
from celery_lockable.scheduler import Answer, Report, Scheduler, Step
from celery_lockable.store import Store
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import new_token, process_name
from celery_lockable.worker.scheduler_chores import SchedulerChores
from celery_lockable.worker.served_queues import ServedQueues
from celery_lockable.worker.starter import Starter, TicketedMessage
from celery_lockable.worker.turns import Request, Share, Turns

logger = logging.getLogger(__name__)

#: A wake-up may be lost, so a worker with scheduled work asks this often. With a full pool it asks more often.
_IDLE_PAUSE, _BUSY_PAUSE = 1.0, 0.25
#: A step that Redis keeps refusing counts as silence after this long.
_PATIENCE = 0.5

Then = Callable[[str], Awaitable[None]]


class Taker:
    """The worker's side of the scheduler: it sends steps, and shares out the pool's slots.

    Use it from the loop, unless a method says otherwise.
    """

    def __init__(
        self,
        app: App,
        store: Store,
        consumer: Consumer,
        pool: Pool,
        loop: Loop,
        conversations: Conversations,
        *,
        queues: ServedQueues,
        starter: Starter,
        chores: SchedulerChores,
        expects_calls: bool,
        may_start: Callable[[], bool],
        on_wait: Callable[[], None],
        stop_replaced: Callable[[frozenset[str]], None],
    ) -> None:
        """``expects_calls`` says whether any task's class asks for the scheduler."""
        self._app, self._scheduler, self._consumer, self._pool = app, Scheduler(store), consumer, pool
        self._loop, self._conversations, self._queues, self._starter = loop, conversations, queues, starter
        self._chores, self._may_start, self._on_wait, self._stop_replaced = chores, may_start, on_wait, stop_replaced
        self._expects_calls, self._lease = expects_calls, store.settings.lease
        self._name, self._number = f"{process_name()}:{new_token()}", 0
        self._turns: Turns[TicketedMessage] = Turns(lambda: pool.size)
        #: The messages that wait out an outage, and those that the step on its way has named.
        self._held_up: list[TicketedMessage] = []
        self._named: list[TicketedMessage] = []
        self._reports: deque[tuple[Report, Then]] = deque()
        self._first_report: object = None
        self._sent_at: float | None = None
        self._ready_band: int | None = None
        # When to ask again: for news, for a rate, for the timers, and to check in.
        self._ask_at = self._ready_at = self._timer_at = self._alarm_at = math.inf
        self._check_in_at = self._failed_until = 0.0
        #: The names that this worker has checked in under: since the consumer was last opened, and ever.
        self._served: list[str] = []
        self._last_served: list[str] = []
        self._is_posted = self._is_counting = False
        self._last_failure = ""

    def start(self) -> None:
        Subscriber(self._scheduler.store, self._loop, self._scheduler.wake_channel(self._name), self._hear).start()
        self._loop.later(0.05, self.tick)

    def tick(self) -> None:
        if self._queues.all_names() != self._served:
            self._check_in_at = 0
        for request in list(self._turns.requests):
            if not requests.is_in_the_pool(request):  # it was revoked there, say
                self._turns.requests.pop(request, None)
        self._advance()

    @property
    def has_reports(self) -> bool:
        return bool(self._reports)

    @property
    def is_busy(self) -> bool:
        """From any thread: whether anything waits here for a pool slot or for Redis."""
        return bool(self._turns.queue or self._reports) or self._sent_at is not None

    @property
    def count_taken(self) -> int:
        return sum(call.is_taken for call in self._turns.calls)

    # What comes from the broker

    def receive(self, received: Message, call: CallPart) -> None:
        message = TicketedMessage(self._starter, received, call)
        self.adopt(call.broker)
        if message.queue:  # the calls behind it will be taken from Redis
            self._queues.in_use.add(f"{message.call.broker}/{message.queue}")
        self._expects_calls = True
        self._begin_counting()
        self._turns.queue.append(message)
        self.advance_soon()

    def adopt(self, broker: str) -> None:
        """Accept a sender's name for our broker, and check in if the name is new."""
        if self._queues.adopt([broker]):
            self.check_in_soon()

    def on_nudge(self, broker: str) -> None:
        self._queues.adopt([broker])
        self._check_in_at = 0
        self.advance_soon()

    def queue_request(self, request: object, message: Message) -> bool:
        """From any thread: give a request to the pool in its turn. Return False if the caller must do so now."""
        if "lockable_delivery" not in vars(message):  # a delivery reports its own end
            if not self._is_counting:
                return False
            requests.on_finish(request, self.on_request_end)
        if not (self._queues.in_use or self._turns.queue or self._turns.calls):
            self._turns.requests[request] = monotonic()
            return False
        band = band_of(self._app, self._consumer.queue_of(message), message.properties.get("priority"))
        self._turns.queue.append(
            Request(request, band, partial(self._pool.without_blocking, self._consumer.to_pool, request))
        )
        self.advance_soon()
        return True

    def on_request_end(self, request: object) -> None:
        """From any thread: note that the request no longer needs a pool slot."""
        self._turns.leave(request)
        if self._turns.queue or self._ready_band is not None:
            self.advance_soon()

    def _begin_counting(self) -> None:
        """Start counting the plain tasks in the pool. A worker that never meets a scheduled call does not need to."""
        if not self._is_counting:
            self._is_counting = True
            for request in requests.in_the_pool():
                self._turns.requests[request] = monotonic()
                requests.on_finish(request, self.on_request_end)

    def close(self) -> None:
        """Forget all that waits here. Celery has dropped its unstarted requests, and unsettled messages come again."""
        self._turns.queue += self._held_up + self._named
        for queued in self._turns.queue:
            if isinstance(queued, TicketedMessage):
                queued.forget()
            else:
                requests.forget(queued.raw)
        self._turns.queue.clear()
        self._held_up, self._served, self._ready_band = [], [], None

    async def leave(self, *, is_final: bool) -> None:
        """Stop being woken. At the very end, leave a message in each queue that has calls and no other worker."""
        answer = await self._scheduler.leave(self._name, self._last_served, is_final=is_final)
        for name in answer.nudges:
            await self._chores.nudge(name)

    # What comes from Redis

    def _hear(self, queue: str) -> None:
        """Post a wake-up from the subscriber to the loop. ``queue`` has a ready call, or is "" for other news."""

        def act() -> None:
            if "/" in queue and queue in self._queues.in_use:
                self._ask_at = 0
            else:
                self._check_in_at = 0
            self._advance()

        self._loop.post(act)

    def report(self, report: Report, then: Then) -> None:
        """From any thread: queue a report for the next step. ``then`` gets Redis's status, unless that is "ok"."""
        self._reports.append((report, then))
        self.advance_soon()

    def advance_soon(self) -> None:
        if not self._is_posted:
            self._is_posted = True
            self._loop.post(self._advance)

    def check_in_soon(self) -> None:
        self._check_in_at = 0
        self.advance_soon()

    def _advance(self) -> None:
        """Share out the free slots, and send a step if there is anything to say or to ask."""
        self._is_posted, now, turns = False, monotonic(), self._turns
        is_open = self._consumer.is_open and not shutdown.has_begun()
        can_ask = self._sent_at is None and now >= self._failed_until
        is_due = is_open and now >= min(self._ask_at, self._ready_at, self._timer_at, self._check_in_at)
        share: Share[TicketedMessage] = Share()
        if is_open and (self._is_silent(now) or not self._may_start()):
            share = turns.let_requests_pass()
            self._held_up += share.messages
            for message in (*share.messages, *self._named):
                message.wait_outside_the_prefetch()
            share.messages = []
        elif is_open:
            turns.queue.extendleft(reversed([message for message in self._held_up if message.is_held]))
            self._held_up = []
            may_be_ready = self._queues.in_use and (is_due or self._reports)
            band = self._ready_band if self._ready_band is not None or not may_be_ready else self._first_band()
            share = turns.share_out(band, self._ready_at - now, can_ask=can_ask)
        if can_ask and (share.calls or share.messages or self._reports or is_due):
            self._send(share, now, is_open=is_open)
        elif self._reports and share.requests and self._pool.is_solo:  # the next step would wait for a whole task
            self._report_apart()
        for request in share.requests:
            request.start()
            if not requests.is_in_the_pool(request.raw):
                self.on_request_end(request.raw)
        self._set_alarm()

    def _first_band(self) -> int:
        """The priority to assume for a call that may be ready: that of the first request in the queue."""
        return self._turns.queue[0].band if self._turns.queue else 0

    def _is_silent(self, now: float) -> bool:
        is_overdue = self._sent_at is not None and now > self._sent_at + _PATIENCE + 4 * self._conversations.round_trip
        return (
            is_overdue
            or now < self._failed_until
            or (self._sent_at is not None and self._conversations.is_redis_silent)
        )

    def _set_alarm(self) -> None:
        moment = max(min(self._ask_at, self._ready_at, self._timer_at, self._check_in_at), self._failed_until)
        if self._sent_at is None and self._consumer.is_open and monotonic() < moment < self._alarm_at:
            self._alarm_at = moment
            self._loop.later(moment - monotonic(), partial(self._on_alarm, moment))

    def _on_alarm(self, moment: float) -> None:
        if moment == self._alarm_at:
            self._alarm_at = math.inf
            self._advance()

    def _take_reports(self) -> list[tuple[Report, Then]]:
        taken = []
        with suppress(IndexError):  # the watchdog may take some too
            while True:
                taken.append(self._reports.popleft())
        return taken

    def _send(self, share: Share[TicketedMessage], now: float, *, is_open: bool) -> None:
        queues, reports, self._number = self._queues, self._take_reports(), self._number + 1
        step = Step(self._name, self._number, queues.broker, reports=[report for report, _ in reports])
        step.blocks = not is_open
        if is_open:
            step.messages = [{"id": each.call.id, "ticket": each.call.ticket} for each in share.messages]
            step.queues, step.brokers = queues.to_take_from(), queues.brokers
            step.slots, step.least_urgent, step.free = share.calls, share.least_urgent, max(share.free, 0)
            step.serial_queues = sorted(queues.in_use.difference(step.queues))
            step.may_record, step.may_publish = self._chores.room
            step.blocks = self._pool.is_solo
            if now >= self._check_in_at:
                step.serves = self._served = self._last_served = queues.all_names()
                step.adopts = queues.brokers[1:] or None
                self._check_in_at = now + min(_IDLE_PAUSE if self._expects_calls else math.inf, self._lease / 3)
        self._sent_at, self._named, self._turns.asked = now, share.messages, share.calls + len(share.messages)
        self._ask_at = self._timer_at = math.inf
        self._ready_at = self._ready_at if self._ready_at > now else math.inf
        if self._conversations.run(
            self._scheduler.step(step), partial(self._on_answer, step, reports), retry_in_outage=True
        ):
            self._on_wait()

    def _report_apart(self) -> None:
        """From any thread: send a step that only reports."""
        reports = self._take_reports()
        step = Step(self._name, None, self._queues.broker, reports=[report for report, _ in reports], blocks=True)
        self._conversations.run(
            self._scheduler.step(step), partial(self._follow_reports, reports), retry_in_outage=True
        )

    def send_old_reports(self) -> None:
        """From the watchdog: send the reports that the loop has left lying since the last time.

        Their calls' leases are no longer renewed, so Redis would soon take those calls for interrupted.
        """
        seen, self._first_report = self._first_report, next(iter(self._reports.copy()), None)
        if seen and seen is self._first_report:
            self._report_apart()

    def _follow_reports(self, reports: list[tuple[Report, Then]], answer: Answer | Exception) -> None:
        if isinstance(answer, Exception):
            return self._reports.extendleft(reversed(reports))
        for (_, then), status in zip(reports, answer.reports, strict=False):
            if status != "ok":
                self._chores.run(then(status))

    def _on_answer(self, step: Step, reports: list[tuple[Report, Then]], answer: Answer | Exception) -> None:
        asked_at, named, now = self._sent_at or 0, self._named, monotonic()
        self._sent_at, self._named, self._turns.asked = None, [], 0
        self._follow_reports(reports, answer)
        self.advance_soon()
        if isinstance(answer, Exception):
            return self._on_failure(answer, named)
        self._ready_band = answer.ready_band
        if answer.timer_in is not None:
            self._timer_at = now + answer.timer_in / 1000
        if answer.ready_in is not None:
            self._ready_at = now + answer.ready_in / 1000
        if answer.in_use is not None:
            self._on_checked_in(answer)
        if self._queues.in_use and answer.ready_band is None and self._turns.queue:
            self._ask_at = min(self._ask_at, now + _BUSY_PAUSE)
        self._chores.take(answer)
        self._starter.start_all(answer, named, asked_at, self._turns, self.report)

    def _on_checked_in(self, answer: Answer) -> None:
        assert answer.in_use is not None
        if set(answer.in_use) - self._queues.in_use:
            self._ask_at, self._expects_calls = 0, True
            self._begin_counting()
        if self._ask_at == 0 and self._queues.in_use.difference(answer.in_use):  # news may have overtaken this answer
            self._check_in_at = 0
        self._queues.in_use = set(answer.in_use)
        if self._queues.adopt(answer.brokers):
            self._check_in_at = 0
        if answer.stopping:
            self._stop_replaced(frozenset(answer.stopping))

    def _on_failure(self, error: Exception, named: list[TicketedMessage]) -> None:
        """Hold a failed step's messages, and try again in a second.

        Redis has answered, but with an error: it is sharded, say. An outage never comes here.
        """
        self._held_up, self._failed_until, self._check_in_at = named + self._held_up, monotonic() + 1, 0
        if (cause := f"{type(error).__name__}: {describe(error)}") != self._last_failure and self._expects_calls:
            self._last_failure = cause
            logger.error("Scheduled calls wait, as this worker's step fails. %s", cause)
