"""Moving lanes on after a death. Ordinary completion never comes here."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import partial
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import WorkerLostError

from celery_lockable.calls.lane import send_slots
from celery_lockable.calls.outcome import backend_for, record_failure
from celery_lockable.calls.parked import Parked
from celery_lockable.errors import LockableError
from celery_lockable.store import native
from celery_lockable.store.lanes import Lane, Slot, find_overdue
from celery_lockable.worker.gate import Gate

logger = logging.getLogger(__name__)


class LaneRecovery:
    """A thread looks for overdue slots, so that an outage does not stall the loop, and the loop recovers them."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._app, self._store = gate, gate.app, gate.store
        self._recovered, self._progressed = native.Alarm(), False

    def watch(self) -> None:
        pause = self._store.settings.lease / 3
        native.sleep(pause)
        while not self._gate.loop.closed:
            more = self._progressed = False
            with suppress(LockableError):
                slots, more = find_overdue(self._store)
                if slots:
                    self._gate.loop.post(partial(self._recover_all, slots))
                    self._recovered.wait(3600)
            native.sleep(0 if more and self._progressed else pause)

    def _recover_all(self, overdue: list[tuple[str, str]]) -> None:
        """A failure needs no retry here: the slot lapses again."""
        try:
            for name, token in overdue:
                if self._gate.to_celery is None or self._gate.outage.down:
                    break
                try:
                    lane = Lane(self._store, name)
                    if not self._is_ours(lane.peek(token)):
                        continue
                    self._progressed = True
                    for slot in lane.recover(token):
                        send_slots(self._app, lane, [slot] if slot.state == "sending" else self._settle(lane, slot))
                except LockableError as error:
                    logger.warning("Could not recover the lane %r: %s", name, error)
                    break
                except Exception:
                    logger.exception("Could not recover the lane %r", name)
        finally:
            self._recovered.ring()

    def _is_ours(self, message: bytes | None) -> bool:
        """A task that this worker lacks may be another application's, which shares the Redis but not the broker."""
        return message is None or Parked.decode(message).header().task in self._app.tasks

    def _settle(self, lane: Lane, slot: Slot) -> list[Slot]:
        """The worker died after this call's body had started, or had ended but was not yet reported."""
        request = Parked.decode(slot.message).request(self._app)
        stored = self._is_stored(request)
        if slot.state == "finishing":
            owed = bool(request.chain or request.callbacks or request.chord) if stored is None else not stored
            return lane.end(slot.token, again=owed)
        if not stored:
            logger.warning("The worker of %s[%s] died; the lane %r moves on", request.task, request.id, lane.name)
            record_failure(self._app, request, WorkerLostError("its worker died while it ran, and it is not acks_late"))
        return lane.end(slot.token)

    def _is_stored(self, request: Any) -> bool | None:
        """Whether the call has a result, or None if there is no telling."""
        backend = backend_for(self._app, request)
        if request.ignore_result or isinstance(backend, (DisabledBackend, RPCBackend)):
            return None
        return backend.get_task_meta(request.id, cache=False)["status"] in states.READY_STATES
