"""Moving lanes on after a death. Ordinary completion never comes here."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from celery.exceptions import WorkerLostError

from celery_lockable.compat.types import App
from celery_lockable.errors import LockableError
from celery_lockable.limits.lane_sending import send_slots
from celery_lockable.model.header import MalformedHeader
from celery_lockable.model.parked import Parked
from celery_lockable.outcome import has_result, record_failure
from celery_lockable.store import Store, native
from celery_lockable.store.failures import describe
from celery_lockable.store.lanes import Lane, Overdue, Slot, SlotState, find_overdue
from celery_lockable.worker.backlog import Backlogs
from celery_lockable.worker.loop import Loop

logger = logging.getLogger(__name__)


class LaneRecovery:
    """A thread looks for overdue slots, so that an outage does not stall the loop, and the loop recovers them."""

    def __init__(self, app: App, store: Store, loop: Loop, backlogs: Backlogs, can_send: Callable[[], bool]) -> None:
        self._app, self._store, self._loop, self._backlogs, self._can_send = app, store, loop, backlogs, can_send
        self._recovered, self._progressed = native.Alarm(), False

    def watch(self) -> None:
        pause = self._store.settings.lease / 3
        native.sleep(pause)
        while not self._loop.closed:
            more = self._progressed = False
            with suppress(LockableError):
                overdue = find_overdue(self._store)
                more = overdue.more
                if overdue.slots or overdue.unreceived:
                    self._loop.post(partial(self._recover_all, overdue))
                    self._recovered.wait(3600)
            native.sleep(0 if more and self._progressed else pause)

    def _recover_all(self, overdue: Overdue) -> None:
        """A failure needs no retry here: the slot lapses again."""
        self._backlogs.forget_lengths()
        try:
            for slots, lapsed in ((overdue.slots, True), (overdue.unreceived, False)):
                for name, token in slots:
                    if not self._can_send():
                        return
                    try:
                        self._recover(Lane(self._store, name), token, lapsed=lapsed)
                    except LockableError as error:
                        logger.warning("Could not recover the lane %r: %s", name, error)
                        return
                    except Exception as error:
                        logger.error(
                            "Could not recover the lane %r: %s: %s", name, type(error).__name__, describe(error)
                        )
        finally:
            self._recovered.ring()

    def _recover(self, lane: Lane, token: str, *, lapsed: bool) -> None:
        data = self._store.run(lane.peek(token))
        message = None
        with suppress(MalformedHeader):  # `send_slots` drops what is no message
            message = Parked.decode(data) if data else None
        if message and message.task_and_id()[0] not in self._app.tasks:
            return  # it may be another application's, which shares the Redis but not the broker
        if message and not lapsed and not self._backlogs.seems_lost(message, token):
            return self._store.run(lane.postpone(token))
        self._progressed = True
        for slot in self._store.run(lane.recover(token)):
            to_send = [slot] if slot.state is SlotState.SENDING else self._settle(lane, slot)
            send_slots(self._app, self._store, lane, to_send)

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
        return self._store.run(lane.end(slot.token, again=unreported and slot.state is SlotState.FINISHING))
