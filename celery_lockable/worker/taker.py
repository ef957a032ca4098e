"""Takes calls from the scheduler when the pool has room, and reports how they end.

One step is on its way at a time. It reports the calls that have ended since the last, and asks for the next ones, so a
lane needs one script for each call.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from celery_lockable.background.subscriber import Subscriber
from celery_lockable.compat import requests, shutdown
from celery_lockable.compat.types import Message
from celery_lockable.model.header import CallPart
from celery_lockable.model.routes import band_of
from celery_lockable.model.task_class import class_option
from celery_lockable.scheduled_calls import chores
from celery_lockable.scheduled_calls.started import Started, Then
from celery_lockable.scheduler import Answer, Report, Scheduler, Step
from celery_lockable.store.commands import BlockingCall, Service
from celery_lockable.store.failures import describe
from celery_lockable.store.lease import new_token, process_name
from celery_lockable.worker.starter import SchedulerChores, Starter
from celery_lockable.worker.turns import QueuedRequest, Share, TicketedMessage, Turns
from celery_lockable.worker.worker import Worker

logger = logging.getLogger(__name__)

#: A wake-up may be lost, so a worker with scheduled work asks this often. With a full pool it asks more often.
_IDLE_PAUSE, _BUSY_PAUSE = 1.0, 0.25
#: A step that Redis keeps refusing counts as silence after this long.
_PATIENCE = 0.5
#: The class options with which a task's calls go through the scheduler.
_SCHEDULED = ("concurrency_key", "run_limits", "debounce_period", "batch_arg")


class Taker:
    """The worker's side of the scheduler: it sends steps, and shares out the pool's slots.

    Use it from the loop, unless a method says otherwise.
    """

    def __init__(
        self,
        worker: Worker,
        *,
        deliver: Callable[[Message, Started, float], None],
        add_again: Callable[[Message], object],
        stop_replaced: Callable[[frozenset[str]], None],
        may_start: Callable[[], bool],
    ) -> None:
        self._worker, self._consumer, self._pool, self._loop = worker, worker.consumer, worker.pool, worker.loop
        self._conversations, self._may_start, self._stop_replaced = worker.conversations, may_start, stop_replaced
        self._turns = turns = Turns(lambda: worker.pool.size, requests.is_plain)
        self._starter = Starter(worker, turns, self.report, deliver, add_again)
        self._chores = SchedulerChores(worker, self.check_in_soon)
        worker.consumer.runs_taken_calls = lambda: any(call.is_taken for call in turns.calls)
        #: The names of this worker's broker. It can have several URLs, so a worker adopts each name that reaches it.
        self._brokers = [worker.broker]
        #: The queues that have calls in Redis, as far as this worker has heard. Each is named "<broker>/<queue>".
        self._in_use: set[str] = set()
        tasks = worker.app.tasks.values()
        self._expects_calls = any(class_option(task, option) is not None for task in tasks for option in _SCHEDULED)
        self._name, self._number = f"{process_name()}:{new_token()}", 0
        #: The messages that wait out an outage, and those that the step on its way has named.
        self._held_up: list[TicketedMessage] = []
        self._named: list[TicketedMessage] = []
        self._reports: deque[tuple[Report, Then]] = deque()
        self._first_report: object = None
        self._sent_at: float | None = None
        self._ready_band: int | None = None
        # When to ask again: for news or for the timers, for a rate, and to check in.
        self._ask_at = self._ready_at = self._alarm_at = math.inf
        self._check_in_at = self._failed_until = 0.0
        #: The names that this worker has checked in under: since the consumer was last opened, and ever.
        self._served: list[str] = []
        self._last_served: list[str] = []
        self.is_started = self._is_posted = self._is_counting = False
        self._last_failure = ""

    def start(self) -> None:
        """Begin to send steps. A worker that has no Redis, or has met nothing guarded, never does."""
        self._scheduler, self.is_started = Scheduler(self._worker.store), True
        Subscriber(self._worker.store, self._loop, self._scheduler.wake_channel(self._name), self._hear).start()
        self._loop.later(0.05, self.tick)

    def tick(self) -> None:
        if self._all_names() != self._served:
            self._check_in_at = 0
        for request in list(self._turns.requests):
            if not requests.is_in_the_pool(request):  # it was revoked there, say
                self._turns.leave(request)
        self._advance()

    @property
    def has_reports(self) -> bool:
        return bool(self._reports)

    @property
    def is_busy(self) -> bool:
        """From any thread: whether anything waits here for a pool slot or for Redis."""
        return bool(self._turns.queue or self._reports) or self._sent_at is not None

    def _all_names(self) -> list[str]:
        queues = self._worker.queue_names
        return [*self._brokers, *(f"{broker}/{queue}" for broker in self._brokers for queue in queues)]

    # What comes from the broker

    def receive(self, received: Message, call: CallPart) -> None:
        message = TicketedMessage(self._worker, received, call)
        self.adopt(call.broker)
        if message.queue:  # the calls behind it will be taken from Redis
            self._in_use.add(f"{call.broker}/{message.queue}")
        self._expect_calls()
        self._turns.queue.append(message)
        if self._worker.slow_redis.is_held_up:
            message.let_the_worker_fetch_on()
        self.advance_soon()

    def on_held_up(self) -> None:
        for queued in (*self._named, *self._turns.queue):
            if isinstance(queued, TicketedMessage):
                queued.let_the_worker_fetch_on()

    def adopt(self, broker: str) -> None:
        """Accept a sender's name for our broker, and check in if the name is new."""
        if broker and broker not in self._brokers:
            self._brokers.append(broker)
            self.check_in_soon()

    def on_nudge(self, broker: str) -> None:
        self.adopt(broker)
        self.check_in_soon()

    def give_to_pool(self, request: object, message: Message) -> None:
        """From any thread: give a request to the pool, in its turn if any scheduled calls compete with it."""
        is_plain = requests.is_plain(request)
        if is_plain and not self._is_counting:
            return self._consumer.to_pool(request)
        if is_plain:  # a delivery reports its own end
            requests.on_finish(request, self.on_request_end)
        if self._in_use or self._turns.queue or self._turns.calls:
            band = band_of(self._worker.app, self._consumer.queue_of(message), message.properties.get("priority"))
            self._turns.queue.append(QueuedRequest(request, band))
            self.advance_soon()
        else:
            self._turns.requests[request] = monotonic()
            self._consumer.to_pool(request)

    def on_request_end(self, request: object) -> None:
        """From any thread: note that the request no longer needs a pool slot."""
        self._turns.leave(request)
        if self._turns.queue or self._ready_band is not None:
            self.advance_soon()

    def _expect_calls(self) -> None:
        """Check in often, and count the plain tasks in the pool. A worker that meets no scheduled call does neither."""
        self._expects_calls = True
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
            broker, _, queue = name.partition("/")
            await BlockingCall(Service.BROKER, partial(self._nudge, broker, queue))

    def _nudge(self, broker: str, queue: str) -> None:
        chores.nudge(self._worker.app, self._worker.publisher.producer(), broker, queue)

    # What comes from Redis

    def _hear(self, queue: str) -> None:
        """Post a wake-up from the subscriber to the loop. ``queue`` has a ready call, or is "" for other news."""

        def act() -> None:
            if "/" in queue and queue in self._in_use:
                self._ask_at = 0
            else:
                self._check_in_at = 0
            self._advance()

        self._loop.post(act)

    def report(self, report: Report, then: Then) -> None:
        """From any thread: queue a report for the next step. ``then`` gets Redis's status for it."""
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
        if not self.is_started:
            return
        is_open = self._consumer.is_open and not shutdown.has_begun()
        can_ask = self._sent_at is None and now >= self._failed_until
        is_due = is_open and now >= min(self._ask_at, self._ready_at, self._check_in_at)
        share = Share()
        if is_open and (self._is_silent(now) or not self._may_start()):
            share = turns.let_requests_pass()
            self._held_up += share.messages
            for message in (*share.messages, *self._named):
                message.wait_outside_the_prefetch()
            share.messages = []
        elif is_open:
            turns.queue.extendleft(reversed(self._held_up))
            self._held_up = []
            may_be_ready = self._in_use and (is_due or self._reports)
            band = self._ready_band if self._ready_band is not None or not may_be_ready else self._first_band()
            is_held_up = self._worker.slow_redis.is_held_up
            share = turns.share_out(band, self._ready_at - now, can_ask=can_ask, is_held_up=is_held_up)
        if can_ask and (share.calls or share.messages or self._reports or is_due):
            self._send(share, now, is_open=is_open)
        elif self._reports and share.requests and self._pool.is_solo:  # the next step would wait for a whole task
            self._report_apart()
        for request in share.requests:
            self._pool.without_blocking(self._consumer.to_pool, request.raw)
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
        moment = max(min(self._ask_at, self._ready_at, self._check_in_at), self._failed_until)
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

    def _send(self, share: Share, now: float, *, is_open: bool) -> None:
        reports, self._number = self._take_reports(), self._number + 1
        step = Step(self._name, self._number, self._worker.broker, reports=[report for report, _ in reports])
        step.blocks, lease = not is_open or self._pool.is_solo, self._worker.settings.lease
        if is_open:
            step.messages = [{"id": each.call.id, "ticket": each.call.ticket} for each in share.messages]
            # A serial queue runs only what it reads from the broker, so no calls are taken from Redis for it.
            step.queues = sorted(name for name in self._in_use if self._consumer.consumes(name.partition("/")[2]))
            step.brokers = self._brokers
            step.slots, step.least_urgent, step.free = share.calls, share.least_urgent, max(share.free, 0)
            step.serial_queues = sorted(self._in_use.difference(step.queues))
            step.may_record, step.may_publish = self._chores.room
            if now >= self._check_in_at:
                step.serves = self._served = self._last_served = self._all_names()
                step.adopts = self._brokers[1:] or None
                self._check_in_at = now + min(_IDLE_PAUSE if self._expects_calls else math.inf, lease / 3)
        self._sent_at, self._named, self._turns.asked = now, share.messages, share.calls + len(share.messages)
        self._ask_at = math.inf
        self._ready_at = self._ready_at if self._ready_at > now else math.inf
        on_answer = partial(self._on_answer, step, reports)
        self._conversations.run(self._scheduler.step(step), on_answer, retry_in_outage=True)

    def _report_apart(self) -> None:
        """From any thread: send a step that only reports."""
        reports = self._take_reports()
        step = Step(self._name, None, self._worker.broker, reports=[report for report, _ in reports], blocks=True)
        self._conversations.run(
            self._scheduler.step(step), partial(self._follow_reports, reports), retry_in_outage=True
        )

    def send_old_reports(self) -> None:
        """From the watchdog: send the reports that the loop has left lying since the last time.

        Until Redis has them, their calls keep their slots and their permits.
        """
        seen, self._first_report = self._first_report, next(iter(self._reports.copy()), None)
        if seen and seen is self._first_report:
            self._report_apart()

    def _follow_reports(self, reports: list[tuple[Report, Then]], answer: Answer | Exception) -> None:
        if isinstance(answer, Exception):
            return self._reports.extendleft(reversed(reports))
        for (_, then), status in zip(reports, answer.reports, strict=False):
            if work := then(status):
                self._chores.run(work)

    def _on_answer(self, step: Step, reports: list[tuple[Report, Then]], answer: Answer | Exception) -> None:
        asked_at, named, now = self._sent_at or 0, self._named, monotonic()
        self._sent_at, self._named, self._turns.asked = None, [], 0
        self._follow_reports(reports, answer)
        self.advance_soon()
        if isinstance(answer, Exception):
            return self._on_failure(answer, named)
        self._ready_band = answer.ready_band
        if answer.timer_in is not None:
            self._ask_at = min(self._ask_at, now + answer.timer_in / 1000)
        if answer.ready_in is not None:
            self._ready_at = now + answer.ready_in / 1000
        if answer.in_use is not None:
            self._on_checked_in(answer)
        if self._in_use and answer.ready_band is None and (self._turns.queue or self._may_be_passed_over(step, answer)):
            self._ask_at = min(self._ask_at, now + _BUSY_PAUSE)
        self._chores.take(answer, asked_at)
        self._starter.start_all(answer, named, asked_at)

    def _may_be_passed_over(self, step: Step, answer: Answer) -> bool:
        """Whether Redis now takes the pool for full, though a slot may become free without its knowledge.

        A step reports the end of a scheduled call, but not that of any other task.
        """
        starts = sum(handed.kind == "start" for handed in answer.handed)
        return bool(step.queues) and step.free <= starts and len(self._turns.calls) + starts < self._pool.size

    def _on_checked_in(self, answer: Answer) -> None:
        assert answer.in_use is not None
        if set(answer.in_use) - self._in_use:
            self._ask_at = 0
            self._expect_calls()
        if self._ask_at == 0 and self._in_use.difference(answer.in_use):  # news may have overtaken this answer
            self._check_in_at = 0
        self._in_use = set(answer.in_use)
        for broker in answer.brokers:
            self.adopt(broker)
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
