"""The part of a lane's recovery that needs the result backend. It has its own thread, so timers never wait for that."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from celery.exceptions import WorkerLostError

from celery_lockable.compat.types import App
from celery_lockable.limits.cancel import record_as_revoked
from celery_lockable.limits.lane_sending import send_slots
from celery_lockable.model.parked import Parked
from celery_lockable.outcome import has_result, record_failure
from celery_lockable.store import Store
from celery_lockable.store.deliveries import count_of
from celery_lockable.store.failures import describe
from celery_lockable.store.lanes import Lane, Slot, SlotState
from celery_lockable.worker.callbacks import background_job
from celery_lockable.worker.loop import Loop
from celery_lockable.worker.publisher import Publisher

logger = logging.getLogger(__name__)


class Settler:
    """Work that it cannot do in time is dropped. Its slot lapses again, and a worker then takes it up afresh."""

    def __init__(self, app: App, store: Store, loop: Loop) -> None:
        self._app, self._store, self._loop, self._publisher = app, store, loop, Publisher(app)
        self._work: queue.Queue[tuple[str, Callable[[], None], float]] = queue.Queue(1000)

    def start(self) -> None:
        threading.Thread(target=self._run, name="celery_lockable settling", daemon=True).start()

    def settle(self, lane: Lane, slot: Slot) -> None:
        """For a call whose body had begun when its worker died, or that has been replaced."""
        self._add(lane.name, partial(self._settle_and_send, lane, slot))

    def record_cancel(self, lane: str, call: str, message: bytes) -> None:
        self._add(lane, partial(record_as_revoked, self._app, self._store, lane, call, message, "cancelled"))

    def _add(self, lane: str, step: Callable[[], None]) -> None:
        with suppress(queue.Full):
            self._work.put_nowait((lane, step, time.monotonic() + self._store.settings.lease))

    def _run(self) -> None:
        while not self._loop.closed:
            lane, step, lapses_at = self._work.get()
            with background_job():
                try:
                    if time.monotonic() < lapses_at and not self._loop.closed:
                        step()
                except Exception as error:
                    logger.error("Could not recover the lane %r: %s: %s", lane, type(error).__name__, describe(error))

    def _settle_and_send(self, lane: Lane, slot: Slot) -> None:
        to_send = self._settle(lane, slot) if slot.state in (SlotState.RUNNING, SlotState.FINISHING) else [slot]
        self._store.run(send_slots(self._app, lane, to_send, lambda: self._publisher.producer))

    def _settle(self, lane: Lane, slot: Slot) -> list[Slot]:
        """The worker died after this call's body had started, or had ended but was not yet reported."""
        request = Parked.decode(slot.message).request(self._app)
        try:
            stored = has_result(self._app, request)
            if slot.state is SlotState.RUNNING and not stored:
                lost = WorkerLostError("its worker died while it ran, and it is not acks_late")
                record_failure(self._app, request, lost)
                logger.warning("The worker of %s[%s] died; the lane %r moves on", request.task, request.id, lane.name)
        except Exception as error:
            name = type(error).__name__
            logger.error("The lane %r waits for the result backend. %s: %s", lane.name, name, describe(error))
            return []
        # Without a result to look at, run it again only if later steps of a workflow may not have been sent.
        unreported = bool(request.chain or request.callbacks or request.chord) if stored is None else not stored
        if not (again := unreported and slot.state is SlotState.FINISHING):
            self._store.run(count_of(self._store, vars(request)).end())
        return self._store.run(lane.end(slot.token, request.id, again=again))
