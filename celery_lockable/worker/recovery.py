"""The worker's timer for lanes. It sends each call whose slot is due: its sleep is over, or its worker has died."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.limits.lane_sending import send_slots
from celery_lockable.model.header import MalformedHeader
from celery_lockable.model.parked import Parked
from celery_lockable.store import Store
from celery_lockable.store.failures import describe
from celery_lockable.store.lane_calls import CANCEL_MARK, take_over_cancel
from celery_lockable.store.lanes import Lane, Overdue, SlotState, find_overdue, issued_at
from celery_lockable.store.lease import new_token
from celery_lockable.worker.backlog import Backlogs
from celery_lockable.worker.callbacks import background_job
from celery_lockable.worker.loop import UNEXPECTED, Loop
from celery_lockable.worker.news import News
from celery_lockable.worker.publisher import Publisher
from celery_lockable.worker.settling import Settler

logger = logging.getLogger(__name__)

#: Slots that fall due close together share a look.
_SHORTEST_PAUSE = 0.02
_MOST_NEWS = 1000


class LaneRecovery:
    """It has a thread of its own, which under gevent is a greenlet. Ordinary completion never comes here."""

    def __init__(
        self,
        app: App,
        store: Store,
        loop: Loop,
        backlogs: Backlogs,
        can_send: Callable[[], bool],
        stop_replaced: Callable[[frozenset[str]], None],
    ) -> None:
        self._app, self._store, self._loop, self._backlogs, self._can_send = app, store, loop, backlogs, can_send
        self._publisher, self._stop_replaced = Publisher(app), stop_replaced
        self._settler = Settler(app, store, loop)
        self._next_look, self._alarm = time.monotonic() + store.settings.lease / 3, threading.Event()
        #: The times at which slots are said to be due.
        self._heard: deque[float] = deque()
        self._progressed = self._met_foreign = False

    def start(self) -> None:
        threading.Thread(target=self._watch, name="celery_lockable lanes", daemon=True).start()
        self._settler.start()
        News(self._store, self._loop, self._store.keys.lanes_channel, self._hear).start()

    def _hear(self, news: str) -> None:
        self._heard.append(moment := time.monotonic() + (int(news) / 1000 if news.isdecimal() else 0))
        if moment < self._next_look or len(self._heard) > _MOST_NEWS:
            self._alarm.set()

    def _sleep(self, seconds: float) -> None:
        self._next_look, earliest = time.monotonic() + seconds, time.monotonic() + min(seconds, _SHORTEST_PAUSE)
        while True:
            self._alarm.clear()
            while self._heard:
                self._next_look = max(min(self._next_look, self._heard.popleft()), earliest)
            if not self._alarm.wait(max(self._next_look - time.monotonic(), 0)):
                return

    def _watch(self) -> None:
        """Wake for the earliest slot in Redis, or for news of an earlier one, and at least three times a lease."""
        longest = pause = self._store.settings.lease / 3
        while True:
            self._sleep(pause)
            if self._loop.closed:
                return
            pause, self._progressed = longest, False
            try:
                # Slots that this worker must leave to others could otherwise hide every slot behind them.
                overdue = find_overdue(self._store, anywhere=self._met_foreign)
                next_look, self._met_foreign = time.monotonic() + min(overdue.seconds_to_next, longest), False
                if overdue.replaced:
                    self._loop.post(partial(self._stop_replaced, overdue.replaced))
                self._recover_all(overdue)
                pause = 0 if overdue.more and self._progressed else max(next_look - time.monotonic(), _SHORTEST_PAUSE)
            except LockableError as error:
                logger.debug("Could not look for overdue calls. %s", error)
            except Exception:
                logger.exception(UNEXPECTED)

    def _recover_all(self, overdue: Overdue) -> None:
        """A failure needs no retry here: the slot lapses again."""
        self._backlogs.forget_lengths()
        for slots, lapsed in ((overdue.slots, True), (overdue.unreceived, False)):
            for name, token in slots:
                if not self._can_send():
                    return
                try:
                    with background_job():
                        self._recover(Lane(self._store, name), token, lapsed=lapsed)
                except LockableError as error:
                    logger.warning("Could not recover the lane %r: %s", name, error)
                    return
                except Exception as error:
                    logger.error("Could not recover the lane %r: %s: %s", name, type(error).__name__, describe(error))

    def _recover(self, lane: Lane, token: str, *, lapsed: bool) -> None:
        if token.startswith(CANCEL_MARK):
            return self._finish_cancel(lane.name, token.removeprefix(CANCEL_MARK))
        data = self._store.run(lane.peek(token))
        message = None
        with suppress(MalformedHeader):  # `send_slots` drops what is no message
            message = Parked.decode(data) if data else None
        if message and message.task_and_id()[0] not in self._app.tasks:
            self._met_foreign = True
            return  # it may be another application's, which shares the Redis but not the broker
        seems_lost = bool(message and self._seems_lost(message, token, lapsed=lapsed))
        if message and not lapsed and not seems_lost:
            return self._store.run(lane.postpone(token))
        self._progressed = True
        if (slots := self._store.run(lane.recover(token, seems_lost=seems_lost))) is None:
            logger.error(
                "The lane %r stops sending its first call: four copies have left the broker, and no worker has "
                "reported one. A worker without celery_lockable may be running them. See `lockable check`.",
                lane.name,
            )
        for slot in slots or ():
            if slot.state is SlotState.SENDING:
                self._store.run(send_slots(self._app, lane, [slot], lambda: self._publisher.producer))
            else:
                self._settler.settle(lane, slot)

    def _finish_cancel(self, lane: str, call: str) -> None:
        """Whoever cancelled this call has died, or could not reach a server."""
        if not (data := self._store.run(take_over_cancel(self._store, lane, call, new_token()))):
            return
        with suppress(MalformedHeader):
            if Parked.decode(data).task_and_id()[0] not in self._app.tasks:
                return  # a worker that knows the task gets its turn after a lease
        self._settler.record_cancel(lane, call, data)

    def _seems_lost(self, message: Parked, token: str, *, lapsed: bool) -> bool:
        """A lapsed slot is recovered whatever the answer, so the broker is asked only about one that has a ticket."""
        return (not lapsed or issued_at(token) > 0) and self._backlogs.seems_lost(message, token)
